import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from findling.pipeline.evaluation import metrics
from findling.pipeline.evaluation.command import score_predictions
from findling.stages.annotations.records import Annotation, LabelledImage

A, B, MISS = (0, 0, 10, 10), (20, 0, 30, 10), (50, 50, 60, 60)


def compare(boxes, true_boxes, classes=None):
    classes = classes or ("thing",) * len(true_boxes)
    found, true = map(Annotation, boxes), map(Annotation, true_boxes, classes)
    return metrics.Pair(LabelledImage.of("a", found), LabelledImage.of("a", true))


def odap(images, threshold):
    return metrics.odap([image.overlaps for image in images], threshold)


def test_a_case_worked_by_hand():
    # P = (1/2, 1/2, 3/5) and R = (1/3, 2/3, 1).
    images = [compare([A, MISS, B], [A, B]), compare([MISS, A], [A])]
    assert odap(images, 0.5) == pytest.approx(53.33, abs=0.005)
    assert metrics.corloc(images) == 50


def test_a_hit_is_half_with_no_extra_pixel():
    assert metrics.corloc([compare([(0, 0, 5, 10)], [A])]) == 100
    assert metrics.corloc([compare([(0, 0, 4.9, 10)], [A])]) == 0


def test_odap_lets_one_box_hit_several_but_counts_a_repeat_as_wrong():
    assert odap([compare([A], [A, (0, 0, 10, 9)])], 0.5) == 100
    assert odap([compare([A, A, B], [A, B])], 0.5) == pytest.approx(50 + 50 * 2 / 3)


def test_odap_looks_five_deep_or_as_deep_as_the_fullest_image():
    late = compare([MISS] * 5 + [A], [A])
    assert odap([compare([MISS] * 4 + [A], [A])], 0.5) == pytest.approx(20)
    assert odap([late], 0.5) == 0
    assert odap([late, compare([], [B] * 6)], 0.5) == pytest.approx(100 / 6 / 7)


def test_no_boxes_and_empty_boxes_score_zero():
    for images in ([compare([], [A])], [compare([(1, 1, 1, 1)], [(1, 1, 1, 1)])]):
        assert metrics.corloc(images) == odap(images, 0.5) == 0
        assert metrics.ap50([images[0].overlaps]) == 0


def test_recall_counts_any_candidate():
    images = [compare([MISS, A], [A, B], ("cat", "dog")), compare([], [A], ("cat",))]
    assert metrics.recall_by_class(images) == {"cat": 50, "dog": 0}


def test_purity_is_weighted_by_category_size():
    assert metrics.purity([(0, "a"), (0, "a"), (0, "b"), (None, "b")]) == 75


def reference_ap50(truth, results):
    """Return pycocotools' figure, with all classes made one. It breaks ties by image id."""
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": truth["images"],
        "categories": [{"id": 1}],
        "annotations": [each | {"category_id": 1, "area": 1} for each in truth["annotations"]],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes([r | {"category_id": 1} for r in results]), "bbox")
    evaluation.params.iouThrs = np.array([0.5])
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    return 100 * evaluation.eval["precision"].mean()


def our_ap50(truth, results, folder):
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "results.json").write_text(json.dumps(results))
    return score_predictions(folder / "results.json", [folder / "truth.json"]).ap50


# So coarse a grid makes equal scores, equal overlaps and overlaps of exactly a half common.
image_ids = st.integers(1, 3)
boxes = st.tuples(*[st.integers(0, 1)] * 2, *[st.integers(2, 4)] * 2).map(list)
true_objects = st.fixed_dictionaries(
    {"image_id": image_ids, "bbox": boxes, "iscrowd": st.sampled_from([0, 0, 0, 1])}
)
found_objects = st.fixed_dictionaries(
    {"image_id": image_ids, "bbox": boxes, "score": st.sampled_from([0.2, 0.5, 1.0])}
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(true_objects, max_size=9).filter(lambda some: any(not o["iscrowd"] for o in some)),
    st.lists(found_objects, min_size=1, max_size=14),
)
def test_ap50_agrees_with_pycocotools(tmp_path_factory, objects, results):
    truth = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in (3, 1, 2)],
        "annotations": [each | {"id": number} for number, each in enumerate(objects, start=1)],
    }
    ours = our_ap50(truth, results, tmp_path_factory.getbasetemp())
    assert ours == pytest.approx(reference_ap50(truth, results), abs=1e-9)


def test_ap50_agrees_with_pycocotools_on_real_truth(shared_data, tmp_path):
    truth = json.loads((shared_data / "coco/truth.json").read_text())
    random = np.random.default_rng(0)
    results = [
        {
            "image_id": each["image_id"],
            "bbox": (each["bbox"] * random.uniform(0.88, 1.12, 4)).tolist(),
            "score": round(random.random(), 1),
        }
        for each in truth["annotations"] * 2
    ]
    assert any(each["iscrowd"] for each in truth["annotations"])
    expected = reference_ap50(truth, results)
    assert 10 < expected < 90
    assert our_ap50(truth, results, tmp_path) == pytest.approx(expected, abs=1e-9)
