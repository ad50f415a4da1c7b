import numpy as np
import pytest

from findling.stages.lod.familiarity import familiarity, fit
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.lod import SAMPLE_CONFIDENCE, SAMPLE_EMBEDDING

LOOKS = np.eye(16, dtype=np.float32)[:2]


def learnt(each):
    """The head is sure of the first look, and a quarter as sure of the second."""
    noise = np.random.default_rng(0).normal(0, 0.03, (2 * each, 16))
    embeddings = quantise(l2_normalise(LOOKS.repeat(each, axis=0) + noise), 8)
    model = fit({SAMPLE_EMBEDDING: embeddings, SAMPLE_CONFIDENCE: np.repeat([0.4, 0.1], each)})
    return familiarity(LOOKS, model)


def test_a_large_collection_doubts_the_look_that_is_seldom_clear():
    assert learnt(2000) == pytest.approx([1, 0.25], abs=0.02)


def test_a_few_images_change_little_and_none_nothing():
    assert learnt(1) == pytest.approx([1, 1], abs=0.13)
    assert learnt(0).tolist() == [1, 1]
