"""Fits the head to examples, from scratch or from an existing head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from findling.stages.lod.head.layers import Floats, Parameters
from findling.stages.lod.head.model import Head
from findling.stages.lod.head.network import forward, initial_tensors
from findling.stages.lod.training.examples import LEVELS, Example, FeatureScaler
from findling.stages.lod.training.losses import total_loss, weigh_batch
from findling.stages.lod.training.optimiser import Optimiser


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int
    batch_size: int = 8
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    dropout: float = 0.3
    """The share of the features' channels that each example loses in each step."""
    background_weight: float = 0.15
    """Low for pseudo-labels, whose background holds objects that nothing has found yet."""


def untrained_head(backbone: str, scaler: FeatureScaler, seed: int) -> Head:
    """Return a random head for the backbone with this checksum."""
    tensors = initial_tensors(len(scaler.mean), np.random.default_rng(seed))
    return Head(backbone, scaler.for_raw(tensors))


def train(
    start: Head,
    examples: Sequence[Example],
    scaler: FeatureScaler,
    settings: TrainingSettings,
    seed: int,
) -> Head:
    """Return `start` after training on examples that `scaler` packed. Their grids may differ.

    It runs on one thread, so on one kind of processor equal arguments give equal weights.
    """
    random, tensors = np.random.default_rng(seed), scaler.for_standardised(start.tensors)
    count = -(-len(examples) // settings.batch_size)
    optimiser = Optimiser(
        tensors, count * settings.epochs, settings.learning_rate, settings.weight_decay
    )
    with threadpool_limits(1):
        for _ in range(settings.epochs if examples else 0):
            for members in np.array_split(random.permutation(len(examples)), count):
                batch = [examples[index] for index in members]
                optimiser.step(_gradients(tensors, batch, settings, random))
        return Head(start.backbone, scaler.for_raw(tensors))


def _gradients(
    tensors: dict[str, Floats],
    batch: Sequence[Example],
    settings: TrainingSettings,
    random: np.random.Generator,
) -> dict[str, Floats]:
    parameters = Parameters(tensors, is_training=True)
    shares = weigh_batch([each.targets for each in batch], settings.background_weight, random)
    for example, weights in zip(batch, shares, strict=True):
        kept = random.random(example.features.shape[2]) >= settings.dropout
        scales = np.asarray(kept / ((1 - settings.dropout) * LEVELS), np.float32)
        output, backward = forward(parameters, example.features * scales)
        backward(total_loss(output, example.targets, weights)[1])
    return parameters.gradients
