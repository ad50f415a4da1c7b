from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from findling.stages.backbone.output import BackboneOutput
from findling.stages.instances import Instances
from findling.stages.lod.training import self_training
from findling.stages.lod.training.examples import PATCH, FeatureScaler
from findling.stages.lod.training.self_training import ScoredTile
from findling.stages.lod.training.training import TrainingSettings
from support.random_head import untrained_head

SIDE = 8
START = untrained_head("any", FeatureScaler(np.zeros(12, np.float32), np.ones(12, np.float32)), 0)


def forward(image, rows, columns):
    """Stand in for the backbone: a patch's features are its mean colour."""
    colours = np.asarray(image.resize((columns, rows), Image.Resampling.BOX), np.float32)
    return BackboneOutput(np.zeros(3, np.float32), np.tile(colours / 255, 4))


def tile(seed, colour="white"):
    x, y = np.random.default_rng(seed).integers(1, SIDE - 3, 2)
    box = np.array([x, y, x + 3, y + 3])
    image = Image.new("RGB", (SIDE * PATCH,) * 2)
    image.paste(colour, (box * PATCH).tolist())
    found = Instances(
        np.float32([box / SIDE]), np.ones(1), [np.ones((5, 5), bool)], np.ones((1, 3))
    )
    return ScoredTile(image, forward(image, SIDE, SIDE).layers, found)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(self_training, "SCENES", 6)
    monkeypatch.setattr(self_training, "TRAINING", TrainingSettings(6, batch_size=4, dropout=0))


def test_a_head_that_comes_to_agree_with_the_sample_is_kept():
    tiles = [tile(seed) for seed in range(24)]
    head = self_training.self_train(START, tiles, forward, 0)
    assert (
        self_training.agreement(head, tiles)
        >= self_training.MIN_AGREEMENT
        > self_training.agreement(START, tiles)
    )


def test_a_head_is_refused_if_the_pseudo_labels_are_not_in_the_pictures():
    tiles = [tile(seed, "black") for seed in range(24)]
    assert self_training.self_train(START, tiles, forward, 0) is START


@pytest.mark.parametrize("count", [0, 3])
def test_a_sample_with_no_objects_changes_nothing(count):
    tiles = [replace(tile(0), found=tile(0).found[:0])] * count
    assert not self_training.has_enough_objects(tiles)
    assert self_training.self_train(START, tiles, forward, 0) is START


def test_a_sample_needs_some_tens_of_objects():
    tiles = [tile(seed) for seed in range(self_training.MIN_OBJECTS)]
    assert self_training.has_enough_objects(tiles)
    assert not self_training.has_enough_objects(tiles[1:])


@pytest.mark.parametrize(
    ("agreements", "step"),
    [
        ((0.9, 0.78, 0.85), 1),
        ((0.9, 0.75, 0.8), 0.5),
        ((0.9, 0.7, 0.76), 0),
        ((0.75, 0.74, 0.75), 1),
        ((0.5, 0.6, 0.6), 0),
    ],
)
def test_drift_is_judged_against_the_first_head_s_own_agreement(agreements, step, monkeypatch):
    of_start_whole_and_half = iter(agreements)
    monkeypatch.setattr(self_training, "agreement", lambda *_: next(of_start_whole_and_half))
    assert self_training.safe_step(START, START, []) == step
