import numpy as np
import pytest

from findling.stages.lod.calibration import Scorer, say_in_threshold, usual_strength


def nodes(*confidences):
    fields = [("token", "i1", (2,)), ("length", "f4"), ("confidence", "f4")]
    return np.array([((1, 0), 1, confidence) for confidence in confidences], fields)


def scores(confidences, support, threshold):
    scorer = Scorer(nodes(), np.zeros(0), np.array([1.0, 0]), 1, threshold)
    evenly = np.ones(len(confidences))
    return scorer.scores(nodes(*confidences), support * evenly, evenly)


def test_a_clear_object_is_exported_however_strongly_another_kind_recurs():
    clear, doubtful = scores([0.55, 0.3], support=0.1, threshold=0.3)
    assert clear > 0.5 > doubtful


def test_faint_clutter_is_not_exported_however_weak_the_rest_is():
    faint, plain = scores([0.03, 0.2], support=0.5, threshold=1e-6)
    assert faint < 0.5 < plain


@pytest.mark.parametrize(
    ("others", "strength"),
    [([np.full(500, 0.6)], 1.0), ([np.full(20, 0.05)] * 100, 0.01)],
    ids=["one crowded image", "many empty images"],
)
def test_the_threshold_follows_the_usual_image(others, strength):
    usual = [np.array([0.6, 0.1])] * 20
    says = np.concatenate([say_in_threshold(image) for image in [*usual, *others]])
    strengths = np.where(np.arange(len(says)) < 40, 0.1, strength)
    assert usual_strength(strengths, says) == pytest.approx(0.1, rel=0.15)
