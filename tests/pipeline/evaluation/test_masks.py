import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import findling
from findling.stages.annotations.masks import mask_from_coco
from support import samples

SQUARE = [[2, 2, 12, 2, 12, 12, 2, 12]]


def encoded(mask):
    runs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return runs | {"counts": runs["counts"].decode()}


def write_coco(path, segmentation, **more):
    annotation = {"image_id": 1, "bbox": [2, 2, 10, 10], "segmentation": segmentation, **more}
    images = [{"id": 1, "file_name": "a.jpg", "width": 30, "height": 20}]
    path.write_text(json.dumps({"images": images, "annotations": [annotation]}))
    return path


@given(st.integers(0, 10_000))
def test_run_lengths_are_read_as_pycocotools_writes_them(seed):
    random = np.random.default_rng(seed)
    mask = random.random((40, 50)) < random.choice([0, 0.002, 0.5, 1])
    assert (coco_mask.decode(mask_from_coco(encoded(mask))(50, 40)) == mask).all()


def test_mask_ap50_agrees_with_pycocotools(shared_data, tmp_path):
    path, random = shared_data / "coco/truth.json", np.random.default_rng(0)
    coco = COCO(path)
    results = [
        {
            "image_id": each["image_id"],
            "bbox": each["bbox"],
            "category_id": each["category_id"],
            "segmentation": encoded(np.roll(coco.annToMask(each), random.integers(9), 1)),
            "score": random.random(),
        }
        for each in coco.dataset["annotations"][::3]
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    evaluation = COCOeval(coco, coco.loadRes(results), "segm")
    evaluation.params.iouThrs, evaluation.params.useCats = np.array([0.5]), 0
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    scores = findling.evaluate(tmp_path / "results.json", path)
    assert scores.mask_ap50 == pytest.approx(100 * evaluation.eval["precision"].mean(), abs=1e-9)
    assert 5 < scores.mask_ap50 < scores.ap50_where_masks


def test_a_store_is_scored_against_instance_masks(finished, tmp_path):
    for number in range(5):
        image, (x0, y0, x1, y1) = samples.picture(number)
        numbers = np.zeros(image.size[::-1], np.uint8)
        numbers[y0:y1, x0:x1] = 7
        Image.fromarray(numbers).convert("P").save(tmp_path / f"{number:04d}.PNG", "PNG")
    scores = findling.evaluate(finished, tmp_path)
    assert (scores.images.with_true_masks, scores.corloc, scores.mask_ap50) == (5, 100, 100)


@pytest.mark.parametrize(("rim", "expected"), [(0, 0), (255, 100)])
def test_masks_join_boxes_and_ignored_pixels_do_not_count(tmp_path, rim, expected):
    numbers = np.full((20, 30), rim, np.uint8)
    numbers[4:9, 4:9] = 1
    (tmp_path / "masks").mkdir()
    Image.fromarray(numbers).save(tmp_path / "masks" / "a.png")
    truth = [write_coco(tmp_path / "truth.json", []), tmp_path / "masks"]
    scores = findling.evaluate(write_coco(tmp_path / "found.json", SQUARE), truth)
    assert (scores.images.scored, scores.ap50, scores.mask_ap50) == (1, 100, expected)


@pytest.mark.parametrize(("found", "true"), [(SQUARE, None), ([], SQUARE)])
def test_there_is_no_figure_unless_both_sides_have_masks(tmp_path, found, true):
    files = write_coco(tmp_path / "found.json", found), write_coco(tmp_path / "truth.json", true)
    assert findling.evaluate(*files).mask_ap50 is None


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [20, 30], "counts": [5, 5]},
        {"size": [20, 30], "counts": [700, -100]},
        {"size": [20, 30], "counts": [300.5, 300.5]},
        {"size": [20, 30], "counts": "é~"},
        {"size": [10**6, 10**6], "counts": [10**12]},
        [[1, 2, 3, 4, 5]],
        [[1, 2, 3, 4, 5, None]],
        "round",
    ],
)
def test_a_malformed_mask_is_named(tmp_path, segmentation):
    truth = write_coco(tmp_path / "truth.json", SQUARE)
    with pytest.raises(findling.UsageError, match=r"masks of a\.jpg"):
        findling.evaluate(write_coco(tmp_path / "found.json", segmentation), truth)
