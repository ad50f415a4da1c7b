from dataclasses import replace

import numpy as np
import pytest

from findling.stages.boxes import pairwise_iou
from findling.stages.lod.head.model import read_head
from findling.stages.lod.training.examples import (
    IGNORE_LABEL,
    PATCH,
    Example,
    FeatureScaler,
    Targets,
)
from findling.stages.lod.training.training import TrainingSettings, train
from support.random_head import untrained_head

SCALER = FeatureScaler(np.full(8, 0.5, np.float32), np.full(8, 2, np.float32))
SETTINGS = TrainingSettings(epochs=6, batch_size=4, dropout=0)


def square(seed, *, boxes_only=False):
    """A bright square of three patches, on a grid of one of two shapes."""
    random, grid = np.random.default_rng(seed), (6, 8) if seed % 2 else (7, 6)
    y, x = random.integers(0, 4, 2)
    labels = np.zeros(grid, np.uint8)
    labels[y : y + 3, x : x + 3] = 1
    features = random.normal(size=(*grid, 8)) + 4 * labels[..., None]
    boxes = PATCH * np.array([[x, y, x + 3, y + 3]], np.float32) if boxes_only else None
    targets = Targets.of(labels.repeat(PATCH, 0).repeat(PATCH, 1), boxes)
    return Example(SCALER.pack(features), targets)


def fit(head):
    example = square(1000)
    prediction = head.predict(SCALER.unpack(example.features))
    best = [prediction.confidence.argmax()]
    return pairwise_iou(prediction.boxes[best], example.targets.boxes[best]).item()


@pytest.fixture(scope="module")
def start():
    return untrained_head("any", SCALER, 0)


@pytest.mark.parametrize("boxes_only", [False, True])
def test_it_learns_to_find_a_square(start, boxes_only):
    examples = [square(seed, boxes_only=boxes_only) for seed in range(32)]
    assert fit(train(start, examples, SCALER, SETTINGS, 0)) > 0.75 > fit(start)


def test_the_seed_decides_the_weights_and_the_start_is_left_alone(start):
    before, settings = start.to_bytes(), TrainingSettings(epochs=1)
    examples = [square(seed) for seed in range(4)]
    a, b, c = (train(start, examples, SCALER, settings, seed).to_bytes() for seed in (0, 0, 1))
    assert a == b != c
    assert start.to_bytes() == before


def test_fine_tuning_starts_from_the_given_head(start):
    same = train(start, [square(0)], SCALER, replace(SETTINGS, learning_rate=0), 0)
    for name, values in start.tensors.items():
        np.testing.assert_allclose(same.tensors[name], values, atol=1e-6)


@pytest.mark.parametrize("label", [0, IGNORE_LABEL])
def test_examples_with_no_object_do_no_harm(start, label):
    example = replace(square(1), targets=Targets.of(np.full((84, 112), label, np.uint8)))
    head = train(start, [example], SCALER, SETTINGS, 0)
    assert all(np.isfinite(values).all() for values in head.tensors.values())


def test_provenance_is_stored_but_leaves_the_checksum(tmp_path):
    built_in = read_head("built-in")
    head = replace(built_in, provenance={"seed": 3, "method": "test"})
    (tmp_path / "head").write_bytes(head.to_bytes())
    again = read_head(str(tmp_path / "head"))
    assert (again.provenance, again.checksum) == (head.provenance, built_in.checksum)
    assert again.to_bytes() == head.to_bytes()
