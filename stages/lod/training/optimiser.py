"""Muon for the head's inner matrices, and AdamW for its other parameters.

Muon (Jordan et al., 2024) gets further than Adam in the few hundred steps that there are. Its
steps are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves both.
"""

from collections.abc import Mapping

import numpy as np

from findling.stages.lod.head.layers import Floats

WARM_UP = 0.08
"""The share of the steps in which the learning rate rises. Then it falls linearly to 0."""
MAX_GRADIENT_NORM = 1
MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.999
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ = 5, (3.4445, -4.775, 2.0315)


class Optimiser:
    """Changes `tensors` in place, over a known number of steps."""

    def __init__(self, tensors: dict[str, Floats], steps: int, rate: float, decay: float) -> None:
        self._tensors, self._steps, self._rate, self._decay = tensors, steps, rate, decay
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
                nesterov = gradient + MOMENTUM * (mean - gradient)
                direction = (
                    0.2 * max(values.shape) ** 0.5 * orthogonalise(np.asarray(nesterov, np.float32))
                )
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
