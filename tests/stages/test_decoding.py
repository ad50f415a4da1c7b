import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from findling.stages.decoding import images as decoding
from findling.stages.decoding.images import (
    IMAGE_SUFFIXES,
    NotAnImageError,
    TooLargeError,
    UndecodableError,
    decode,
    plain_format,
)

WHITE, RED = (255, 255, 255), (255, 0, 0)


def saved(image, format, **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def scene(width=96, height=64):
    """A smooth picture that no turn or mirror maps onto itself."""
    y, x = np.mgrid[:height, :width]
    bands = [255 * x / width, 255 * y / height, 255 * x * y / (width * height)]
    return Image.fromarray(np.dstack(bands).astype(np.uint8))


def difference(a, b):
    assert a.size == b.size
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM", "GIF"]
)
def test_each_format_is_read_by_content(format):
    result = decode(saved(scene(), format))
    assert (result.width, result.height, result.orientation, result.note) == (96, 64, 1, "")
    assert result.image.mode == "RGB"
    assert difference(result.image, scene()) < 5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_orientation_is_applied_once_and_recorded(format, tag):
    stored = scene()
    stored.getexif()[ExifTags.Base.Orientation] = tag
    upright = ImageOps.exif_transpose(stored)
    result = decode(saved(scene(), format, exif=stored.getexif()))
    assert (result.width, result.height, result.orientation) == (*upright.size, tag)
    assert difference(result.image, upright) < 5


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\xff\xff", b"Exif\0\0rubbish"])
def test_damaged_metadata_is_ignored(exif, recwarn):
    assert decode(saved(scene(), "JPEG", exif=exif)).orientation == 1
    assert not recwarn


def test_reduced_jpeg_reports_its_full_upright_size():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    result = decode(saved(scene(1600, 800), "JPEG", exif=exif), at_least=150)
    assert (result.width, result.height) == (800, 1600)
    assert result.image.size == (200, 400)


def test_alpha_is_blended_onto_white():
    image = Image.new("RGBA", (3, 1))
    image.putdata([(255, 0, 0, 0), (255, 0, 0, 128), (255, 0, 0, 255)])
    pixels = np.asarray(decode(saved(image, "PNG")).image)
    assert pixels.tolist() == [[[255, 255, 255], [255, 127, 127], [255, 0, 0]]]


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [
        ("P", "GIF", 0),
        ("P", "PNG", 0),
        ("L", "PNG", 0),
        ("I;16", "PNG", 0),
        ("RGB", "PNG", (0,) * 3),
    ],
)
def test_a_transparent_colour_is_white(mode, format, key):
    data = saved(Image.new(mode, (4, 4)), format, transparency=key)
    assert decode(data).image.getpixel((0, 0)) == WHITE


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [("CMYK", (0, 255, 255, 0), RED), ("1", 1, WHITE), ("L", 9, (9, 9, 9)), ("LA", (9, 0), WHITE)],
)
def test_other_modes_become_rgb(mode, colour, expected):
    image = decode(saved(Image.new(mode, (4, 4), colour), "TIFF")).image
    assert image.getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 100 * 257, 200 * 257], "uint16", [0, 100, 200]),
        ([0, 819, 4095], "uint16", [0, 51, 255]),
        ([0, 819, 4095], ">u2", [0, 51, 255]),
        ([0, 0.2, 0.8], "float32", [0, 51, 204]),
        ([0, 0.2 / 1024, 0.8 / 1024], "float32", [0, 64, 255]),
        ([0, 51, 204], "float32", [0, 51, 204]),
        ([-1000, -181, 3095], "int32", [0, 51, 255]),
        ([np.nan, 0.8, np.inf], "float32", [0, 204, 255]),
        ([np.nan, np.nan, np.nan], "float32", [0, 0, 0]),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, dtype, expected):
    for compression in (None, "tiff_lzw") if dtype != ">u2" else (None,):  # one for each reader
        image = Image.fromarray(np.array([values], dtype=dtype))
        data = saved(image, "TIFF", compression=compression)
        assert np.asarray(decode(data).image)[0, :, 0].tolist() == expected


def scientific(values, **options):
    out = io.BytesIO()
    tifffile.imwrite(out, values, **options)
    return out.getvalue()


@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 4095), ("u4", 2**32 - 1), ("f2", 1), ("f4", 1), ("f8", 255)]
)
def test_deep_tiffs_as_scientists_write_them(dtype, white):
    colour = (np.asarray(scene()) / 255 * white).astype(dtype)
    grey, planes = scene().getchannel("R").convert("RGB"), np.moveaxis(colour, 2, 0)
    for data, expected in (
        (scientific(colour, photometric="rgb", compression="zlib"), scene()),
        (scientific(planes, photometric="rgb", planarconfig="separate"), scene()),
        (scientific(planes[0]), grey),
        (scientific(white - planes[0], photometric="miniswhite"), grey),
    ):
        assert difference(decode(data).image, expected) < 2  # 252 may become white


@pytest.mark.parametrize(
    "options",
    [
        {"byteorder": ">", "bigtiff": True},
        {"byteorder": ">", "bigtiff": True, "compression": "jpeg", "tile": (32, 32)},
        {"compression": "jpeg2000"},
        {"compression": "jpegxl"},
        {"compression": "lerc"},
        {"compression": "webp"},
        {"compression": "zstd"},
    ],
    ids=str,
)
def test_sound_tiffs_that_pillow_cannot_read(options):
    result = decode(scientific(np.asarray(scene()), photometric="rgb", **options))
    assert (difference(result.image, scene()) < 3, result.note) == (True, "")


def test_large_metadata_is_no_damage():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "history " * 500_000, zip=True)
    data = saved(scene(), "PNG", pnginfo=text, icc_profile=bytes(3_000_000))
    assert difference(decode(data).image, scene()) == 0


def test_a_gap_in_a_decoder_is_named_and_not_called_damage():
    data = bytes(imagecodecs.jpeg8_encode(np.zeros((32, 32), "u2"), bitspersample=12))
    with pytest.raises(UndecodableError, match=r"^unsupported kind of JPEG file: .*12-bit"):
        decode(data)


def test_a_deep_tiff_keeps_every_other_rule():
    pixels = np.full((2, 4, 6, 4), 0.8, "f4")
    pixels[0, 0, 0, 3], pixels[0, 1:, :, 3] = 0, 1
    turned = [(ExifTags.Base.Orientation, "H", 1, 6)]
    data = scientific(pixels, photometric="rgb", extrasamples=["unassalpha"], extratags=turned)
    result = decode(data)
    assert (result.width, result.height, result.orientation) == (4, 6, 6)
    assert result.note == "first of 2 frames, 32-bit values stretched from 0 to 1"
    assert [result.image.getpixel((x, 0)) for x in (3, 0)] == [WHITE, (204, 204, 204)]
    with pytest.raises(TooLargeError):
        decode(data, max_pixels=23)


@pytest.mark.parametrize(("kind", "alpha"), [(2, b""), (6, b"\xff\xff")])
def test_twelve_bit_colour_in_a_png_is_not_black(kind, alpha):
    def chunk(content):
        length, checksum = struct.pack(">I", len(content) - 4), zlib.crc32(content)
        return length + content + struct.pack(">I", checksum)

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, kind, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, 4095, 819, 0) + alpha)
    data = saved(scene(), "PNG")[:8] + b"".join(map(chunk, (header, pixels, b"IEND")))
    assert (decode(data).image.getpixel((0, 0)), plain_format(data)) == ((255, 51, 0), None)


def test_only_what_every_program_shows_alike_is_plain():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    assert [plain_format(saved(scene(), name)) for name in ("JPEG", "PNG")] == ["JPEG", "PNG"]
    for data in (
        saved(scene(), "JPEG", exif=exif),
        saved(scene(), "PNG", exif=exif),
        saved(scene(), "JPEG")[:-9],
        saved(scene().convert("CMYK"), "JPEG"),
        saved(scene(), "PNG", transparency=(0, 0, 0)),
        saved(scene(), "WEBP"),
    ):
        assert plain_format(data) is None


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF", "WEBP", "MPO", "AVIF"])
def test_the_first_frame_is_taken_and_noted(format):
    first, *later = (Image.new("RGB", (32, 32), name) for name in ("red", "green", "blue"))
    result = decode(saved(first, format, save_all=True, append_images=later))
    assert result.note == "first of 3 frames"
    assert difference(result.image, first) < 3


@pytest.mark.parametrize(
    ("format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("PPM", {})]
)
def test_a_truncated_file_gives_what_it_holds(format, options):
    whole = scene(320, 320)
    data = saved(whole, format, **options)
    result = decode(data[: len(data) * 3 // 4])
    assert result.note == "truncated"
    top = (0, 0, 320, 100)
    assert difference(result.image.crop(top), whole.crop(top)) < 3


@pytest.mark.parametrize(
    ("format", "kept"), [("JPEG", 100), ("PNG", 20), ("PNG", 43), ("WEBP", 60)]
)
def test_a_file_cut_before_its_pixels_is_undecodable(format, kept):
    with pytest.raises(UndecodableError, match=f"^damaged or unsupported {format} file$"):
        decode(saved(scene(), format)[:kept])


@pytest.mark.parametrize(
    "data", [b"", b"<html>404</html>", b"%PDF-1.7", saved(scene(), "EPS")[:99]]
)
def test_other_content_is_not_an_image(data):
    with pytest.raises(NotAnImageError):
        decode(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"])
def test_random_damage_raises_only_the_declared_errors(format):
    clean, random = saved(scene(32, 24), format), np.random.default_rng(0)
    for _ in range(40):
        data = bytearray(clean)
        data[random.integers(min(len(data), 200))] = random.integers(256)
        try:
            result = decode(bytes(data), max_pixels=100_000)
        except (NotAnImageError, UndecodableError, TooLargeError):
            continue
        assert (result.image.mode, result.image.size) == ("RGB", (result.width, result.height))


def test_size_is_refused_from_the_header_alone():
    data = saved(scene(), "PNG")
    header = b"IHDR" + struct.pack(">II", 50_000, 40_000) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(TooLargeError, match="50000 × 40000 pixels, over the limit of 400,000,000"):
        decode(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_our_pixel_limit_replaces_pillows_and_leaves_it_set(format, monkeypatch):
    data = saved(scene(), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode(data, max_pixels=96 * 64).image.size == (96, 64)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_real_files_of_every_format(shared_data):
    paths = [path for path in (shared_data / "formats").rglob("*") if path.suffix in IMAGE_SUFFIXES]
    images = {path.name: decode(path.read_bytes(), at_least=100).image for path in paths}
    assert {image.mode for image in images.values()} == {"RGB"}
    for tag in (3, 5, 6, 8):
        assert difference(images[f"Portrait_{tag}.jpg"], images["Portrait_1.jpg"]) < 3
    assert difference(images["RGB_10__128x128.heif"], images["RGB_16__128x128.png"]) < 3
    assert difference(images["pil_sample_cmyk.jpg"], images["pil_sample_rgb.jpg"]) < 5


@pytest.mark.parametrize("tag", range(1, 9))
def test_an_image_of_several_tiles_is_blended_and_turned_exactly(tag):
    stored = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(1030, 1100, 4), dtype="u1")
    )
    expected = Image.new("RGB", stored.size, "white")
    expected.paste(stored, mask=stored)
    expected.getexif()[ExifTags.Base.Orientation] = tag
    result = decode(saved(stored, "PNG", exif=expected.getexif(), compress_level=0))
    assert np.array_equal(result.image, ImageOps.exif_transpose(expected))


def heic(image):
    import pillow_heif

    out = io.BytesIO()
    pillow_heif.from_pillow(image).save(out, quality=95)
    return out.getvalue()


def test_heic_is_read_with_the_extra_and_names_it_without(monkeypatch):
    data = heic(scene())
    assert difference(decode(data).image, scene()) < 5
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for content in (data, data[:8] + b"mif1" + data[12:]):
        with pytest.raises(UndecodableError, match=r"pip install 'findling\[heic\]'") as caught:
            decode(content)
        assert caught.type is decoding.MissingDecoderError


def test_nothing_but_heic_reaches_its_decoder(tmp_path):
    avif = saved(scene(), "AVIF")
    others = [
        avif[:8] + b"mif1" + avif[12:100],
        b"\0\0\0\x14ftypisom\0\0\0\0mp41" + b"heic" * 9,
        b"\0\0\0\x14ftypmif1\0\0\0\0miaf" + bytes(99),
    ]
    program = f"""
import contextlib, sys
from findling.stages.decoding.images import NotAnImageError, UndecodableError, decode
for data in {others}:
    with contextlib.suppress(NotAnImageError, UndecodableError):
        decode(data)
print([name for name in sys.modules if "heif" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
