import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import findling
from findling.pipeline.operations.demo import copy_photographs
from findling.stages.decoding import images as decoding
from findling.stages.decoding.images import decode

ROWS, COLUMNS = np.mgrid[:120, :160]
SCENE = np.rint(127.5 + 127.5 * np.sin(ROWS / 17) * np.cos(COLUMNS / 23))
COLOUR = np.dstack([SCENE, SCENE[::-1], SCENE[:, ::-1]])


def tiff(values, dtype="u2", no_data=None, **options):
    out = io.BytesIO()
    tags = [] if no_data is None else [(42113, "s", 0, no_data)]
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(out, values.astype(dtype), extratags=tags, **options)
    return out.getvalue()


def png(values):
    return bytes(imagecodecs.png_encode(values.astype("u2")))


def pnm(values, text=False):
    magic = 2 + (values.ndim == 3) + 3 * (not text)
    header = f"P{magic}\n# 1 2 3\n{values.shape[1]} {values.shape[0]}\n65535\n".encode()
    if text:
        return header + " ".join(map(str, values.astype(int).ravel())).encode()
    return header + values.astype(">u2").tobytes()


WRITERS = {
    "png": png,
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, byteorder=">", bigtiff=True),
    "float lzw tiff": lambda values: tiff(values, "f4", compression="lzw", predictor=True),
    "pnm": pnm,
    "text pnm": lambda values: pnm(values, text=True),
    "jpeg 2000": lambda values: bytes(imagecodecs.jpeg2k_encode(values.astype("u2"), level=0)),
}


def saved(image, format, **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def shown(data):
    return np.asarray(decode(data).image, float)


def spoiled(values, place, value):
    values = values.copy()
    values[place] = value
    return values


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("scene", [SCENE, COLOUR], ids=["grey", "colour"])
def test_a_narrow_range_with_a_hot_and_a_dead_pixel_fills_the_picture(write, scene):
    data = write(spoiled(spoiled(29315 + 2 * scene, (0, 0), 65535), (0, 9), 0))
    assert np.abs(shown(data) - np.atleast_3d(scene))[1:].max() == 0
    assert decode(data).note.endswith("-bit values stretched from 29315 to 29825")
    assert decoding.is_deep(data)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_photograph_that_uses_most_of_the_scale_is_its_8_bit_form(write):
    muted = 30 + COLOUR * 3 // 4
    scale = 1 if write is WRITERS["float lzw tiff"] else 257
    assert np.array_equal(shown(write(muted * scale)), muted)


@pytest.mark.parametrize(
    ("dtype", "fills", "declared"),
    [
        ("u2", [0], None),
        ("u2", [65535], None),
        ("u2", [0, 65535], None),
        ("i2", [-9999, 0], None),
        ("f4", [np.finfo("f4").min, 9.96921e36], None),
        ("f8", [np.finfo("f8").min, np.finfo("f8").max], None),
        ("f4", [np.nan, np.inf, -np.inf], "nan"),
        ("u2", [2900], "2900"),  # too near the range to be told otherwise
        ("f4", [2900.1], "2900.1"),
    ],
)
def test_borders_without_data_are_left_out_of_the_range(dtype, fills, declared, recwarn):
    values = np.vstack([3000 + 2 * SCENE, *(np.full((20, 160), fill) for fill in fills)])
    assert np.array_equal(shown(tiff(values, dtype, declared))[:120, :, 0], SCENE)
    assert not recwarn


def test_transparent_pixels_are_white_and_left_out_of_the_range():
    values = np.vstack([3000 + 2 * SCENE, np.full((20, 160), 2900)])
    expected = np.vstack([SCENE, np.full((20, 160), 255)])
    with_alpha = np.dstack([values, 65535 * (values > 2900)])
    for data in (
        saved(Image.fromarray(values.astype("u2")), "PNG", transparency=2900),
        png(with_alpha),
        tiff(with_alpha, photometric="minisblack", extrasamples=["unassalpha"]),
    ):
        assert np.array_equal(shown(data)[..., 0], expected)


def test_many_hot_pixels_and_a_hot_column_are_left_out():
    random = np.random.default_rng(0)
    hot = spoiled(random.random(SCENE.shape) < 0.01, np.s_[:, 77], True)
    values = np.where(hot, random.integers(5000, 65535, SCENE.shape), 100 + 2 * SCENE)
    assert np.array_equal(shown(tiff(values))[~hot, 0], SCENE[~hot])


@pytest.mark.parametrize("side", [1, 2, 4])
@pytest.mark.parametrize("ground", [500, 29300])
def test_a_few_bright_objects_stand_out_from_a_noisy_ground(side, ground):
    values = np.random.default_rng(0).normal(ground, 5, SCENE.shape)
    values[20 : 20 + side, 20 : 20 + side] += 3000
    values[80 : 80 + side, 90 : 90 + side] += 1500
    greys = shown(tiff(values))[..., 0]
    assert greys[values < ground + 100].max() < 110
    assert min(greys[20, 20], greys[80, 90] + 110) > 240
    assert side < 3 or greys[80, 90] < 160  # not clipped


def test_objects_on_a_ground_of_zero_all_show():
    inside = SCENE > 200
    greys = shown(tiff(np.where(inside, 30000 + SCENE, 0)))[..., 0]
    assert (greys[~inside].max(), greys[inside].min(), greys.max()) == (0, 85, 255)


def test_one_very_bright_thing_leaves_the_scene_visible():
    values = 100 + 2 * SCENE
    values[50:58, 50:58] = 50000 + 100 * np.arange(64).reshape(8, 8)
    greys = shown(tiff(values))[..., 0]
    assert np.abs(greys[60:] - SCENE[60:] / 2).max() < 3
    assert greys[50:58, 50:58].min() > 230


@pytest.mark.parametrize("write", [png, tiff, pnm])
def test_a_truncated_deep_file_gives_what_it_holds(write):
    data = write(29315 + 2 * np.tile(COLOUR, (4, 1, 1)))
    result = decode(data[: len(data) * 3 // 4])
    assert result.note.startswith("truncated, ")
    assert np.array_equal(np.asarray(result.image)[:120], COLOUR)


def test_a_deep_png_is_turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(Image.fromarray((100 + 2 * SCENE).astype("u2")), "PNG", exif=exif)
    assert np.array_equal(shown(data)[..., 0], np.rot90(SCENE, -1))


def test_a_float_pnm_is_upright():
    data = saved(Image.fromarray((SCENE / 255).astype("f4")), "PPM")
    assert np.array_equal(shown(data)[..., 0], SCENE)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    ("bands", "colours", "note"),
    [(2, [0, 1, 0], ""), (3, [0, 1, 2], ""), (20, [0, 1, 2], "first 3 of 20 bands")],
)
def test_bands_make_one_picture(dtype, planar, bands, colours, note):
    values = np.tile(COLOUR, 7)[..., :bands]
    stored = values if planar == "contig" else np.moveaxis(values, 2, 0)
    data = tiff(stored, dtype, photometric="minisblack", planarconfig=planar, compression="lzw")
    assert np.array_equal(shown(data), COLOUR[..., colours])
    stretched = "16-bit values stretched from 0 to 255" * (dtype == "u2")
    assert decode(data).note == ", ".join(filter(None, [note, stretched]))


def test_only_stretched_files_are_deep_and_no_header_raises():
    image = Image.fromarray(COLOUR.astype("u1"))
    for format in ("PNG", "TIFF", "PPM", "JPEG2000", "JPEG"):
        data = saved(image, format)
        assert (decoding.is_deep(data), decode(data).note) == (False, "")
    for write in WRITERS.values():
        data = write(COLOUR)
        answers = [decoding.is_deep(data[:length]) for length in (*range(0, 300, 7), len(data))]
        assert (answers[0], answers[-1]) == (False, True)


@pytest.mark.slow
def test_a_scene_has_the_same_best_object_in_any_depth(tmp_path):
    photographs, source = copy_photographs(tmp_path / "all"), tmp_path / "source"
    source.mkdir()
    names = ("coffee.png", "flower.jpg", "astronaut.png")
    for name in names:
        grey = np.asarray(Image.open(photographs / name).convert("L"), float)
        forms = {
            "8": tiff(grey, "u1"),
            "narrow": tiff(29315 + grey / 255 * 500),
            "hot": png(spoiled(100 + grey / 255 * 400, (10, 10), 65535)),
            "declared": tiff(spoiled(grey / 9, np.s_[:4], -9999), "f4", "-9999"),
            "undeclared": tiff(spoiled(29315 + grey, np.s_[:, :4], 0)),
        }
        for form, data in forms.items():
            (source / f"{name}-{form}.tif").write_bytes(data)
    findling.discover(source, tmp_path / "store", workers=0)
    results = findling.open(tmp_path / "store")
    for name in names:
        expected = results.image(f"{name}-8.tif").objects[0].box
        for form in forms:
            boxes = [found.box for found in results.image(f"{name}-{form}.tif").objects]
            assert boxes[:1] == [pytest.approx(expected, abs=12)], (name, form)
