"""Fits a head to examples."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from threadpoolctl import threadpool_limits

from findling.stages.lod.head.model import Head
from findling.stages.lod.head.network import Floats, Parameters, forward
from findling.stages.lod.training.examples import LEVELS, Example, FeatureScaler
from findling.stages.lod.training.losses import total_loss, weigh_batch

WARM_UP = 0.08
"""The share of the steps in which the learning rate rises. Then it falls linearly to 0."""
MAX_GRADIENT_NORM = 1
MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.999
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ = 5, (3.4445, -4.775, 2.0315)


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


def train(
    start: Head,
    examples: list[Example],
    scaler: FeatureScaler,
    settings: TrainingSettings,
    seed: int,
) -> Head:
    """Return `start` after training on examples that `scaler` packed. Their grids may differ.

    It runs on one thread, so on one kind of processor equal arguments give equal weights.
    """
    random, tensors = np.random.default_rng(seed), scaler.for_standardised(start.tensors)
    count = -(-len(examples) // settings.batch_size)
    optimiser = Optimiser(tensors, count * settings.epochs, settings)
    with threadpool_limits(1):
        for _ in range(settings.epochs if examples else 0):
            for members in np.array_split(random.permutation(len(examples)), count):
                batch = [examples[index] for index in members]
                optimiser.step(_gradients(tensors, batch, settings, random))
        return Head(start.backbone, scaler.for_raw(tensors))


def _gradients(
    tensors: dict[str, Floats], batch: list[Example], settings: TrainingSettings, random: Generator
) -> dict[str, Floats]:
    parameters = Parameters(tensors, is_training=True)
    shares = weigh_batch([each.targets for each in batch], settings.background_weight, random)
    for example, weights in zip(batch, shares, strict=True):
        kept = random.random(example.features.shape[2]) >= settings.dropout
        scales = np.asarray(kept / ((1 - settings.dropout) * LEVELS), np.float32)
        output, backward = forward(parameters, example.features * scales)
        backward(total_loss(output, example.targets, weights)[1])
    return parameters.gradients


class Optimiser:
    """Muon for the inner matrices, and AdamW for the rest. It changes `tensors` in place.

    Muon (Jordan et al., 2024) gets further than Adam in the few hundred steps that there are. Its
    steps are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves both.
    """

    def __init__(self, tensors: dict[str, Floats], steps: int, settings: TrainingSettings) -> None:
        self._tensors, self._steps = tensors, steps
        self._rate, self._decay = settings.learning_rate, settings.weight_decay
        self._means = {name: np.zeros_like(values) for name, values in tensors.items()}
        self._squares = {
            name: np.zeros_like(values)
            for name, values in tensors.items()
            if values.ndim == 1 or name.startswith(("margins", "output"))
        }
        self._done = 0

    def step(self, gradients: Mapping[str, Floats]) -> None:
        progress = (self._done + 0.5) / self._steps
        rate = self._rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        self._done += 1
        norm = sum(float(np.vdot(each, each)) for each in gradients.values()) ** 0.5
        clipping = min(MAX_GRADIENT_NORM / (norm + 1e-6), 1)
        for name, values in self._tensors.items():
            gradient, mean = clipping * gradients[name], self._means[name]
            mean += (1 - MOMENTUM) * (gradient - mean)
            if name in self._squares:
                direction = self._adam(mean, gradient, self._squares[name])
            else:
                nesterov = np.asarray(gradient + MOMENTUM * (mean - gradient), np.float32)
                direction = 0.2 * max(values.shape) ** 0.5 * orthogonalise(nesterov)
            values -= rate * (direction + self._decay * values)

    def _adam(self, mean: Floats, gradient: Floats, square: Floats) -> Floats:
        square += (1 - SQUARE_MOMENTUM) * (gradient**2 - square)
        deviation = np.sqrt(square / (1 - SQUARE_MOMENTUM**self._done)) + 1e-8
        return np.asarray(mean / (1 - MOMENTUM**self._done) / deviation)


def orthogonalise(matrix: Floats) -> Floats:
    """Bring a matrix's singular values near to 1, by the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / max(float(np.linalg.norm(matrix)), 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * (gram @ gram)) @ matrix
    return matrix
