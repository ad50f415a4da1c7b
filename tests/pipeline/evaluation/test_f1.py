import pickle

import pytest

import findling
from findling.pipeline.evaluation import metrics
from findling.stages.annotations.records import Annotation, LabelledImage
from support.made_store import File, Thing, write_store

A, B, C, D, MISS = ((x, 0, x + 10, 10) for x in range(0, 100, 20))


def compare(predicted, true, crowds=()):
    """Take (box, score, category) rows, best first, and {box: class}."""
    found = [Annotation(box, "" if c is None else str(c), score) for box, score, c in predicted]
    truth = [*map(Annotation, true, true.values()), *(Annotation(c, is_crowd=True) for c in crowds)]
    return metrics.Pair(LabelledImage.of("a", found), LabelledImage.of("a", truth))


def test_the_threshold_is_inclusive_and_a_repeat_is_wrong():
    rows = [(A, 0.9, 0), (A, 0.5, 0), (B, 0.4, 0), (MISS, 0.1, 0)]
    images = [compare(rows, dict.fromkeys([A, B, C, D], "cat")).overlaps]
    assert metrics.precision_recall_f1(images, 0.5) == pytest.approx((50, 25, 100 / 3))
    assert metrics.precision_recall_f1(images, 1) == (0, 0, 0)
    assert metrics.best_f1(images) == pytest.approx(400 / 7)


def test_no_threshold_parts_equal_scores():
    image = compare([(A, 0.5, 0), (MISS, 0.5, 0)], {A: "cat"})
    assert metrics.best_f1([image.overlaps]) == pytest.approx(200 / 3)


def test_boxes_in_a_crowd_count_for_nothing():
    image = compare([(MISS, 0.9, 0), (MISS, 0.8, 0), (A, 0.7, 0)], {A: "cat"}, crowds=[MISS])
    assert metrics.precision_recall_f1([image.overlaps], 0) == (100, 100, 100)
    assert metrics.best_f1([image.overlaps]) == metrics.named_f1([image], 0) == 100


@pytest.mark.parametrize(
    ("categories", "correct", "taken"),
    [
        ((0, 0, 1, 2, 2), 3, 3),  # the category of nothing is dropped
        ((0, 0, 0, 0, 0), 2, 5),  # as often a cat as nothing, so it is kept
        ((0, 0, 1, 1, 1), 2, 2),  # more often nothing than a dog
        ((0, 1, None, None, 2), 2, 2),  # two categories may share a name
    ],
)
def test_named_f1(categories, correct, taken):
    rows = [*zip([A, B, C, MISS, MISS], [0.9] * 5, categories, strict=True), (D, 0.1, 0)]
    image = compare(rows, {A: "cat", B: "cat", C: "dog", D: "dog"})
    assert metrics.named_f1([image], 0.5) == pytest.approx(200 * correct / (taken + 4))


def test_every_box_of_a_crowded_image_counts_and_only_hits_are_kept():
    boxes = [(x, 0, x + 10, 10) for x in range(0, 30_000, 20)]
    image = compare([(box, 1, 0) for box in boxes], dict.fromkeys(boxes, "car"))
    assert metrics.ap50([image.overlaps]) == metrics.odap([image.overlaps], 0.5) == 100
    assert len(pickle.dumps(image)) < 200 * len(boxes)


def test_a_store_scores_as_its_default_export_does(tmp_path):
    things = (Thing(0, 0.9), Thing(1, 0.2, box=(110, 10, 150, 50)))
    made = write_store(tmp_path, [File("a.jpg", things)])
    exported, truth = tmp_path / "default.json", tmp_path / "all.json"
    findling.export(made, exported, shapes="boxes")
    findling.export(made, truth, shapes="boxes", min_score=0)
    store, file = findling.evaluate(made, truth), findling.evaluate(exported, truth)
    assert (store.overall_recall, store.best_f1) == (50, 100)
    assert (store.precision, store.overall_recall, store.f1) == (
        file.precision,
        file.overall_recall,
        file.f1,
    )
