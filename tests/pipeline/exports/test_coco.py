import io
import json
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from findling.pipeline.exports.coco import SIGNATURE, write_coco
from findling.pipeline.found import UNCATEGORISED, FoundImage, FoundObject

CORNER = np.array([[1, 1], [1, 0]], dtype=bool)


def thing(box=(2, 1, 12, 9), score=0.9, category=0, mask=CORNER):
    return FoundObject(0, box, score, category, np.ones(1, np.float32), mask)


def exported(*objects, min_score=0.0):
    out = io.StringIO()
    count = write_coco(lambda: [FoundImage(0, "a.jpg", 20, 10, objects)], out, min_score=min_score)
    content = json.loads(out.getvalue())
    assert count == len(content["annotations"])
    return content


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_pycocotools_reads_it_back(tmp_path):
    keys = ["l'església #1.JPG", '"><b>.jpg', "\udcff.jpg"]
    objects = (thing(), thing((0.5, 1, 4, 5.25), 0.6, UNCATEGORISED, None), thing(score=0.1))
    images = [FoundImage(i, key, 20, 10, objects if i else ()) for i, key in enumerate(keys)]
    path = tmp_path / "coco.json"
    with path.open("w", encoding="ascii") as out:
        assert write_coco(lambda: iter(images), out, min_score=0.6) == 4
    assert path.read_text().startswith(SIGNATURE)

    coco = COCO(path)
    assert set(coco.dataset) == {"info", "licenses", "images", "annotations", "categories"}
    assert {i: image["file_name"] for i, image in coco.imgs.items()} == dict(enumerate(keys, 1))
    assert (list(coco.anns), coco.getAnnIds(imgIds=1)) == ([1, 2, 3, 4], [])
    masked, plain = coco.imgToAnns[2]
    mask = objects[0].mask(20, 10)
    np.testing.assert_array_equal(coco.annToMask(masked), mask)
    assert (masked["bbox"], masked["area"], masked["score"]) == ([2, 1, 10, 8], mask.sum(), 0.9)
    assert (plain["bbox"], plain["segmentation"], plain["iscrowd"]) == ([0.5, 1, 3.5, 4.25], [], 0)
    assert coco.cats[masked["category_id"]]["name"] == "category 0"
    assert coco.cats[plain["category_id"]]["name"] == "uncategorised"


def edges(limit):
    halves = st.lists(st.integers(0, 2 * limit), min_size=2, max_size=2, unique=True)
    return st.just([0, limit]) | halves.map(lambda pair: [half / 2 for half in sorted(pair)])


@settings(deadline=None, derandomize=True, database=None)
@given(edges(20), edges(10), arrays(bool, (3, 4)))
def test_run_lengths_equal_pycocotools_own(xs, ys, box_mask):
    found = thing((xs[0], ys[0], xs[1], ys[1]), mask=box_mask)
    (annotation,) = exported(found)["annotations"]
    expected = coco_mask.encode(np.asfortranarray(found.mask(20, 10), dtype=np.uint8))
    assert annotation["segmentation"] == {"size": [10, 20], "counts": expected["counts"].decode()}
    assert annotation["area"] == coco_mask.area(expected)


def test_boxes_are_clipped_and_empty_ones_dropped():
    beyond = thing((-10, -10, 30, 20), mask=np.ones((2, 2), bool))
    (kept,) = exported(beyond, thing((25, 0, 30, 5)), thing((3, 3, 3, 8)))["annotations"]
    assert (kept["bbox"], kept["area"]) == ([0, 0, 20, 10], 200)


def test_a_category_keeps_its_id_whatever_else_is_exported():
    objects = thing(category=5), thing(score=0.2, category=0)
    everything, best = exported(*objects), exported(*objects, min_score=0.5)
    assert best["categories"] == everything["categories"][1:]
    assert best["annotations"] == everything["annotations"][:1]


def test_only_the_best_hundred_are_written():
    annotations = exported(*(thing(score=1 - i / 200) for i in range(150)))["annotations"]
    assert [each["score"] for each in annotations] == [1 - i / 200 for i in range(100)]


def test_images_are_not_held_in_memory():
    alive = weakref.WeakSet()

    def images():
        for number in range(20):
            assert len(alive) <= 2
            image = FoundImage(number, f"{number}.jpg", 20, 10, (thing(),))
            alive.add(image)
            yield image

    assert write_coco(images, io.StringIO(), min_score=0) == 20
