"""Differentiable layers in NumPy.

Each returns its output and its backward pass: a function that takes the gradient of that output,
adds to the gradients of the layer's parameters, and returns the gradient of the input. Prediction
never calls that function, so one definition serves both uses. Activations are (patch, channel).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Backward = Callable[[Floats], Floats]

DIRECTIONS = tuple((y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x)


@dataclass(frozen=True)
class Parameters:
    """A network's tensors by name, and the sums of their gradients so far."""

    values: Mapping[str, Floats]
    is_training: bool = False
    """Whether a backward pass will follow."""
    gradients: dict[str, Floats] = field(default_factory=dict)

    def accumulate(self, name: str, gradient: Floats) -> None:
        if name in self.gradients:
            self.gradients[name] += gradient
        else:
            self.gradients[name] = gradient


def sigmoid(logits: NDArray[np.floating]) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits), np.float32)


def linear(
    parameters: Parameters, name: str, x: Floats, *, is_input: bool = False
) -> tuple[Floats, Backward]:
    """An affine map. If `x` is the network's input, its gradient is left empty, to save time."""
    weight = parameters.values[f"{name}.weight"]

    def backward(gradient: Floats) -> Floats:
        parameters.accumulate(f"{name}.weight", gradient.T @ x)
        parameters.accumulate(f"{name}.bias", gradient.sum(axis=0))
        return x[:0] if is_input else gradient @ weight

    return x @ weight.T + parameters.values[f"{name}.bias"], backward


def layer_norm(parameters: Parameters, name: str, x: Floats) -> tuple[Floats, Backward]:
    weight, channels = parameters.values[f"{name}.weight"], x.shape[1]
    normal = x - x.mean(axis=1, keepdims=True)
    deviation = np.sqrt(np.einsum("ij,ij->i", normal, normal) / channels + 1e-5)[:, None]
    normal /= deviation

    def backward(gradient: Floats) -> Floats:
        parameters.accumulate(f"{name}.weight", np.einsum("ij,ij->j", gradient, normal))
        parameters.accumulate(f"{name}.bias", gradient.sum(axis=0))
        scaled = gradient * weight
        along = np.einsum("ij,ij->i", scaled, normal)[:, None] / channels
        scaled -= scaled.mean(axis=1, keepdims=True) + along * normal
        return np.asarray(scaled / deviation)

    return normal * weight + parameters.values[f"{name}.bias"], backward


def spatial_shift(x: Floats, grid: tuple[int, int], stride: int) -> tuple[Floats, Backward]:
    """Take each eighth of the channels from another of the eight patches `stride` away."""
    return _shifted(x, grid, stride), lambda gradient: _shifted(gradient, grid, -stride)


def attention(queries: Floats, keys: Floats, values: Floats) -> tuple[Floats, Backward]:
    """Softmax attention, unscaled. The backward pass gives the three gradients side by side."""
    weights = queries @ keys.T
    weights -= weights.max(axis=1, keepdims=True)
    np.exp(np.maximum(weights, -30, out=weights), out=weights)  # denormals are slow
    totals = weights.sum(axis=1)[:, None]
    means = weights @ values / totals

    def backward(gradient: Floats) -> Floats:
        gradient = gradient / totals
        of_logits = gradient @ values.T
        of_logits -= np.einsum("ij,ij->i", gradient, means)[:, None]
        of_logits *= weights
        return np.hstack([of_logits @ keys, of_logits.T @ queries, weights.T @ gradient])

    return means, backward


def _shifted(x: Floats, grid: tuple[int, int], stride: int) -> Floats:
    source = x.reshape(*grid, len(DIRECTIONS), -1)
    target = np.zeros_like(source)
    for part, (down, across) in enumerate(DIRECTIONS):
        (to_y, from_y), (to_x, from_x) = _slices(down * stride), _slices(across * stride)
        target[to_y, to_x, part] = source[from_y, from_x, part]
    return target.reshape(x.shape)


def _slices(offset: int) -> tuple[slice, slice]:
    """Return the places along an axis that have a neighbour at this offset, and the neighbours."""
    if offset > 0:
        return slice(None, -offset), slice(offset, None)
    return slice(-offset, None), slice(None, offset or None)
