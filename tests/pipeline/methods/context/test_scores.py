import pytest

from findling.pipeline.methods.context.coco_keypoints import FoundKeypoint, TrueKeypoint
from findling.pipeline.methods.context.purity_coverage import curve, shuffled_area
from findling.pipeline.methods.context.transfer import precision_recall

LABELS = {k: frozenset(names) for k, names in enumerate(["a", "a", "ab", "b", "b", "c", "c", "c"])}


def test_purity_and_coverage_of_a_worked_case():
    clusters = [
        [0, 3, 5, 6],
        [0, 1, 2, 99],
        [2, 3, 4, 5],
        [99],
    ]  # purities ½, 1, ¾; 99 has no truth
    scored = curve(clusters, LABELS)
    assert scored.purity == [100, 87.5, 75]
    assert scored.coverage == [37.5, 75, 87.5]
    assert scored.area == pytest.approx(37.5 + 0.875 * 37.5 + 0.75 * 12.5)
    assert scored.area_to_half == pytest.approx(37.5 + 0.875 * 12.5)
    unsorted = curve(clusters, LABELS, by_purity=False)
    assert (unsorted.purity, unsorted.coverage) == ([50, 75, 75], [50, 75, 87.5])


def test_shuffled_labels_score_as_chance_does():
    labels = {image: frozenset("ab"[image % 2]) for image in range(4)}
    assert curve([[0, 2]], labels).area == 50
    assert shuffled_area([[0, 2]], labels) == pytest.approx(50 * (1 / 3 + 2 / 3 / 2), abs=2)


def test_precision_and_recall_of_a_worked_case_with_a_repeat():
    truth = [TrueKeypoint("a", 0, 0, 0, 100), TrueKeypoint("a", 0, 12, 0, 200)]
    truth += [TrueKeypoint("a", 1, 50, 50, 100), TrueKeypoint("b", 0, 0, 0, 100)]
    found = [
        FoundKeypoint("a", 0, 31, 0, 6, 0),  # 19 from the larger object's, which allows 20
        FoundKeypoint("a", 0, 1, 0, 9, 0),
        FoundKeypoint("a", 0, 5, 0, 8, 0),  # a repeat, although the other is within reach
        FoundKeypoint("b", 1, 0, 0, 7, 0),  # the wrong label
        FoundKeypoint("a", 1, 60, 50, 5, 0),  # at the limit
    ]
    scored = precision_recall(found, truth, 0.1)
    assert scored.recall == [25, 25, 25, 50, 50]
    assert scored.precision == pytest.approx([100, 50, 100 / 3, 50, 40])
    assert (scored.area(), scored.area(30)) == (37.5, 27.5)
    assert precision_recall([], truth, 0.1).area() == 0
