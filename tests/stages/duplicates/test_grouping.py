import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from findling.stages.duplicates import grouping
from support import samples
from support.copies import EDITS, as_jpeg, groups_of


@pytest.fixture(scope="module")
def photographs():
    return [Image.fromarray(load()).reduce(2) for load in (data.astronaut, data.coffee, data.cat)]


def test_edited_copies_join_their_originals_and_no_other(photographs, monkeypatch):
    monkeypatch.setattr(grouping, "BATCH", 2)
    for name, edit in EDITS.items():
        copies = [as_jpeg(edit(photograph)) for photograph in photographs]
        assert groups_of(photographs + copies).tolist() == [0, 1, 2, 0, 1, 2], name


def test_clumps_of_copies_become_one_group(photographs):
    clumps = [edit(photographs[0]) for edit in EDITS.values()]
    groups = groups_of([photographs[1], *(clump.reduce(2) for clump in clumps * 30)])
    assert groups.tolist() == [0] + [1] * 30 * len(clumps)


def _grey(values):
    return Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert("RGB")


_Y, _X = np.mgrid[-1:1:128j, -1:1:128j]


def _slide(random):
    image = _grey(random.normal(200, 2, _X.shape))
    for x, y in random.uniform(10, 112, (12, 2)):
        ImageDraw.Draw(image).ellipse((x, y, x + 5, y + 5), (150, 110, 150))
    return _grey(np.asarray(image.convert("L")) * (_X**2 + _Y**2 < 0.9))


def _page(random):
    image = Image.new("L", (210, 300), "white")
    for y in range(25, 275, 7):
        for x in range(20, 180, 14):
            ImageDraw.Draw(image).rectangle((x, y, x + random.integers(4, 13), y + 3), "grey")
    return image.convert("RGB")


def _dot(random):
    x, y, radius = *random.uniform(-0.3, 0.3, 2), random.uniform(0.05, 0.3)
    return _grey(255 * (np.hypot(_X - x, _Y - y) > radius))


LOOK_ALIKES = {
    "flat": lambda random: Image.new("RGB", (64, 64), (random.integers(256),) * 3),
    "noise": lambda random: _grey(random.normal(240, 3, _X.shape)),
    "sky": lambda random: as_jpeg(_grey(random.uniform(100, 150) + random.uniform(10, 100) * _Y)),
    "vignette": lambda random: _grey(
        random.normal(230, 2, _X.shape) - random.uniform(30, 100) * (_X**2 + _Y**2)
    ),
    "dot": _dot,
    "slide": _slide,
    "page": _page,
    "ellipse": lambda random: samples.picture(int(random.integers(1 << 30)))[0],
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_different_pictures_of_one_kind_stay_apart(kind):
    random = np.random.default_rng(0)
    assert groups_of(LOOK_ALIKES[kind](random) for _ in range(30)).tolist() == list(range(30))


def test_another_colour_is_another_picture(photographs):
    swapped = Image.merge("YCbCr", [photographs[1].convert("YCbCr").split()[i] for i in (0, 2, 1)])
    assert groups_of([photographs[1], swapped.convert("RGB")]).tolist() == [0, 1]


def test_real_slides_join_only_where_they_show_one_field(shared_data):
    paths = sorted((shared_data / "blood/images").iterdir())
    groups = groups_of(Image.open(path).convert("RGB") for path in paths)
    joined = [(paths[to].stem, paths[at].stem) for at, to in enumerate(groups) if at != to]
    assert joined == [("BloodImage_00037", "BloodImage_00038")]


def _frame(background, places):
    frame = background.copy()
    for x, y in places:
        ImageDraw.Draw(frame).ellipse((x, y, x + 9, y + 9), (20, 200, 20))
    return frame


def test_frames_of_one_camera_join_only_their_own_copies(photographs):
    random = np.random.default_rng(0)
    frames = [_frame(photographs[0], random.uniform(20, 225, (3, 2))) for _ in range(300)]
    copies = [as_jpeg(frame.reduce(2)) for frame in frames[:40]]
    assert groups_of(frames + copies).tolist() == [*range(300), *range(40)]


def test_a_slow_change_does_not_chain_into_one_group(photographs):
    changed = _frame(photographs[0], [(180, 150)])
    frames = [Image.blend(photographs[0], changed, step / 59) for step in range(60)]
    groups = groups_of(frames)
    spans = [np.ptp(np.flatnonzero(groups == group)) for group in set(groups)]
    assert max(spans) < 30
    assert len(spans) < 20


@pytest.mark.parametrize("domain", ["chess", "aerial_cars"])
def test_real_frames_whose_objects_differ_are_not_copies(domain, shared_data):
    paths = sorted((shared_data / "domains" / domain / "images").iterdir())
    frames = [Image.open(path).convert("RGB") for path in paths]
    copies = [as_jpeg(frame.reduce(2), 50) for frame in frames]
    assert groups_of(frames + copies).tolist() == [*range(len(frames))] * 2
