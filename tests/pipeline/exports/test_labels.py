import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from scipy.ndimage import binary_fill_holes

from findling.pipeline.exports.dataset import held_out
from findling.pipeline.exports.folder import Stems, class_folders, folded, sanitise
from findling.pipeline.exports.labels import labels_of, polygon_area
from findling.pipeline.output.text import element, name_cell, path_cell, xml
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject


def thing(box, mask=None):
    return FoundObject(0, box, 0.9, 0, np.ones(1, np.float32), mask)


def labelled(*objects, size=(20, 10)):
    return labels_of(FoundImage(0, "a.jpg", *size, objects), Names())


def edges(limit):
    halves = st.lists(st.integers(0, 2 * limit), min_size=2, max_size=2, unique=True)
    return st.just([0, limit]) | halves.map(lambda pair: [half / 2 for half in sorted(pair)])


@given(edges(20), edges(10), arrays(bool, (3, 4)))
def test_run_lengths_equal_pycocotools_own(xs, ys, box_mask):
    found = thing((xs[0], ys[0], xs[1], ys[1]), box_mask)
    (label,) = labelled(found)
    expected = coco_mask.encode(np.asfortranarray(found.mask(20, 10), dtype=np.uint8))
    runs = {"size": [10, 20], "counts": expected["counts"].decode()}
    assert label.run_lengths() == (runs, coco_mask.area(expected))
    x0, y0, x1, y1 = label.pixel_box
    assert 0 <= x0 < x1 <= 20
    assert 0 <= y0 < y1 <= 10
    for polygon in label.polygons():
        assert len(polygon) >= 3
        assert ((polygon >= label.box[:2]) & (polygon <= label.box[2:])).all()


@given(arrays(bool, (4, 5)).filter(np.any))
def test_polygons_cover_the_mask_joined_or_not(cells):
    found = thing((30, 10, 230, 130), binary_fill_holes(cells).repeat(4, 0).repeat(4, 1))
    (label,) = labelled(found, size=(250, 130))
    true = found.mask(250, 130)
    for polygons in (label.polygons(), [label.polygon()]):
        runs = coco_mask.frPyObjects([each.ravel().tolist() for each in polygons], 130, 250)
        expected = coco_mask.encode(np.asfortranarray(true, dtype=np.uint8))
        assert coco_mask.iou([coco_mask.merge(runs)], [expected], [0]) > 0.93


def test_a_fine_mask_gives_few_corners_and_no_holes():
    distance = np.hypot(*np.ogrid[-1:1:700j, -1:1:700j])
    ring_and_island = ((distance > 0.5) & (distance < 1)) | (distance < 0.2)
    (label,) = labelled(thing((0, 0, 700, 700), ring_and_island), size=(700, 700))
    (polygon,) = label.polygons()
    assert len(polygon) < 50
    assert abs(polygon_area(polygon) / (np.pi * 350**2) - 1) < 0.02


def test_a_small_object_in_a_huge_image_takes_little_memory():
    (label,) = labelled(thing((9, 9, 33, 33), np.tri(24, dtype=bool)), size=(40_000, 40_000))
    label.polygon()  # loads the kernels
    tracemalloc.start()
    try:
        assert len(label.polygon()) < 10
        assert label.run_lengths()[1] == label.pixels().sum() == 300
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_boxes_are_clipped_and_empty_ones_dropped():
    beyond = thing((-10, -10, 30, 20), np.ones((2, 2), bool))
    (kept,) = labelled(beyond, thing((25, 0, 30, 5)), thing((3, 3, 3, 8)))
    assert (kept.box, kept.run_lengths()[1]) == ((0, 0, 20, 10), 200)
    assert sorted(kept.polygon().tolist()) == [[0, 0], [0, 10], [20, 0], [20, 10]]


FRAGMENTS = [*"aAéÉßẞ/.~1 _-\n?", "e\u0301", "é" * 200, ".jpg", ".PNG"]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join), unique=True))
def test_stems_are_plain_and_distinct_and_outlast_growth(keys):
    def stems(count):
        stem = Stems(keys[:count])
        return [stem(FoundImage(id, key, 1, 1, ())) for id, key in enumerate(keys[:count])]

    every = stems(len(keys))
    assert len(set(map(folded, every))) == len(keys)
    assert stems(len(keys) // 2) == every[: len(keys) // 2]
    for stem in every:
        assert 0 < len(stem.encode()) < 200
        assert stem[0] not in ".-"
        assert not set(stem) & set('/\\<>:"|?*#%& \n')


def test_ordinary_names_are_kept():
    assert [sanitise(name) for name in ("IMG_01.v2-b", "हिन्दी", "..", "Con")] == [
        "IMG_01.v2-b",
        "हिन्दी",
        "__",
        "_Con",
    ]
    folders = class_folders({1: "a b", 2: "A/B", 3: "index"}, reserved="index")
    assert folders == {1: "a_b", 2: "A_B~2", 3: "index~3"}


def test_text_stays_text():
    assert [path_cell(key) for key in ("=1.jpg", "-a.jpg", " a.jpg", "007", "7.jpg")] == [
        "./=1.jpg",
        "./-a.jpg",
        "./ a.jpg",
        "./007",
        "7.jpg",
    ]
    assert [name_cell(name) for name in ("@a", "'a", "a=b")] == ["'@a", "''a", "a=b"]
    assert xml(element("a", "\a<", b="\n")) == '<a b="&#10;">\\x07&lt;</a>\n'


def test_the_split_has_its_share_and_two_sides_and_ignores_growth():
    hashes = np.random.default_rng(0).integers(2**64, size=5000, dtype=np.uint64)
    read = np.ones(5000, bool)
    whole = held_out(hashes, read, 0.2)
    assert abs(whole.mean() - 0.2) < 0.02
    np.testing.assert_array_equal(held_out(hashes[:100], read[:100], 0.2), whole[:100])
    for fraction in (0.001, 0.999):
        assert 0 < held_out(hashes[:3], read[:3], fraction).sum() < 3
    assert not held_out(hashes[[0, 0]], read[:2], 0.999).any()
    assert not held_out(hashes, read, 0).any()
