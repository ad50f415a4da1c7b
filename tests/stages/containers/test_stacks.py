import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from findling.stages.decoding.images import decode
from findling.storage_schemas.errors import UsageError
from support import samples
from support.containers import pixels_of, read_all

PLANES = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 20, 24), np.uint8)
"""Time, depth, channel, row, column."""
LAYOUTS = {
    "imagej": {"imagej": True},
    "imagej with one header": {"imagej": True, "truncate": True},
    "ome": {"ome": True, "compression": "zlib", "photometric": "minisblack"},
    "tifffile": {"bigtiff": True, "byteorder": ">", "photometric": "minisblack"},
}


def shown(source, **settings):
    return {key: pixels_of(content) for key, content in read_all(source, **settings).items()}


def assert_pictures(found, expected):
    """`expected` is (picture, colour, row, column)."""
    assert list(found) == [f"a.tif#{number}" for number in range(len(expected))]
    assert np.array_equal(list(found.values()), np.moveaxis(expected, 1, 3))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("RGB", "raw"),
        ("RGB", "jpeg"),
        ("RGBA", "tiff_lzw"),
        ("P", "packbits"),
        ("CMYK", "tiff_adobe_deflate"),
        ("1", "group4"),
        ("F", "raw"),
    ],
)
def test_a_page_is_the_picture_that_it_would_be_alone(tmp_path, mode, compression):
    pages, exif = [samples.picture(number)[0].convert(mode) for number in range(11)], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"compression": compression, "tiffinfo": dict(exif)}
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:], **options)
    found = read_all(tmp_path)
    assert list(found) == [f"a.tif#{number}" for number in range(11)]
    assert len({content.hash for content in found.values()}) == 11
    for page, content in zip(pages, found.values(), strict=True):
        page.save(tmp_path / "alone.tif", **options)
        alone, part = decode((tmp_path / "alone.tif").read_bytes()), decode(content.data)
        assert (part.orientation, part.note) == (6, alone.note)
        assert np.array_equal(part.image, alone.image)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_channels_make_one_picture_and_planes_several(tmp_path, layout):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, metadata={"axes": "TZCYX"}, **LAYOUTS[layout])
    planes = PLANES.reshape(6, 4, 20, 24)
    merged = planes[:, :3].copy()
    merged[:, 0] = planes[:, [0, 3]].max(axis=1)
    assert_pictures(shown(tmp_path), merged)
    assert_pictures(shown(tmp_path, channels="2"), planes[:, [1, 1, 1]])
    assert_pictures(shown(tmp_path, channels="4,1"), planes[:, [3, 0, 3]])
    assert_pictures(shown(tmp_path, channels="3,2,1", planes="max"), PLANES.max(axis=1)[:, 2::-1])
    assert list(read_all(tmp_path, planes="first")) == ["a.tif"]
    with pytest.raises(UsageError, match="has only 4 channels"):
        read_all(tmp_path, channels="5")
    with pytest.raises(UsageError, match=r"catalog\.max_parts"):
        read_all(tmp_path, max_parts=23)


def test_a_file_of_one_picture_keeps_its_plain_key(tmp_path):
    channels = PLANES[0, 0, :3]
    tifffile.imwrite(tmp_path / "channels.tif", channels, imagej=True, metadata={"axes": "CYX"})
    with tifffile.TiffWriter(tmp_path / "overviews.tif") as file:
        file.write(np.dstack(channels), metadata=None)
        file.write(np.dstack(channels)[::2, ::2], subfiletype=1, metadata=None)
    found = read_all(tmp_path)
    assert list(found) == ["channels.tif", "overviews.tif"]
    assert found["overviews.tif"].data == (tmp_path / "overviews.tif").read_bytes()
    for content in found.values():
        assert np.array_equal(pixels_of(content), np.dstack(channels))
        assert decode(content.data).note == ""


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_bands_are_chosen_and_change_the_content_hash(tmp_path, planar):
    bands = PLANES[0, 0] if planar == "separate" else np.dstack(PLANES[0, 0])
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig=planar)
    chosen = read_all(tmp_path, channels="4,3,2")["a.tif"]
    assert np.array_equal(pixels_of(chosen), np.dstack(PLANES[0, 0, :0:-1]))
    assert chosen.hash != read_all(tmp_path, channels="4,3,1")["a.tif"].hash


def test_a_projection_keeps_the_orientation_and_the_value_for_no_data(tmp_path):
    planes = PLANES[0, :, 0].astype("u2") + 1000
    planes[:, :5] = 1300
    tags = [(ExifTags.Base.Orientation, "H", 1, 6), (42113, "s", 0, "1300")]
    options = {"photometric": "minisblack", "extratags": tags}
    tifffile.imwrite(tmp_path / "a.tif", planes, **options)
    tifffile.imwrite(tmp_path / "flat.tif", planes.max(axis=0), **options)
    found = shown(tmp_path, planes="max")
    assert np.array_equal(found["a.tif"], found["flat.tif"])
    assert (found["a.tif"].shape, found["a.tif"][:, -5:].max()) == ((24, 20, 3), 0)


def test_plain_pages_are_projected(tmp_path):
    for plane in PLANES[0, :, 0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True, metadata=None)
    assert np.array_equal(shown(tmp_path, planes="max")["a.tif"][..., 0], PLANES[0, :, 0].max(0))


def test_a_stack_that_is_cut_short_gives_its_whole_pages_and_says_so(tmp_path):
    for plane in PLANES[0, 0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True, metadata=None)
    whole = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(whole[: len(whole) * 7 // 10])
    found = read_all(tmp_path)
    assert np.array_equal(pixels_of(found["a.tif#1"])[..., 0], PLANES[0, 0, 1])
    assert (found["a.tif#2"], found["a.tif#3"]) == (
        "damaged or unsupported stack file",
        "damaged or cut short from here on",
    )


@pytest.mark.parametrize("ome", [False, True])
def test_a_thumbnail_with_a_series_of_its_own_is_left_out(tmp_path, ome):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=ome) as file:
        file.write(PLANES[0, 0, 0])
        file.write(PLANES[0, 0, 0, :3, :17], subfiletype=1)
    assert list(read_all(tmp_path)) == ["a.tif"]


def test_tifffiles_planes_under_one_header_are_all_read(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0, 0], truncate=True, photometric="minisblack")
    assert_pictures(shown(tmp_path), PLANES[0, 0, :, None].repeat(3, axis=1))


def test_a_projection_keeps_white_as_zero(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0, :, 0], photometric="miniswhite")
    projected = shown(tmp_path, planes="max")["a.tif"]
    assert np.array_equal(projected[..., 0], 255 - PLANES[0, :, 0].max(axis=0))


def test_channels_over_the_pixel_limit_are_not_decoded(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0, 0], imagej=True, metadata={"axes": "CYX"})
    assert list(read_all(tmp_path, max_pixels=480)) == ["a.tif"]
    with pytest.raises(UsageError, match=r"24 × 20 pixels \(catalog.max_pixels\)"):
        read_all(tmp_path, max_pixels=479)
