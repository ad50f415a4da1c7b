"""The instance head's network in NumPy, for both prediction and training.

Backbone features are projected to 128 channels, and pass through four residual blocks that mix
nearby patches and one layer of global attention. Activations are (patch, channel).

Each layer returns its output and its backward pass: a function that takes the gradient of that
output, adds to the gradients of the layer's parameters, and returns the gradient of the input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Backward = Callable[[Floats], Floats]

DIRECTIONS = tuple((y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x)

STRIDES = (1, 2, 4, 1)
"""How many patches away each block looks."""
ATTENTION_BEFORE = 2
"""The block that follows the attention layer."""
HEADS, KEY, VALUE = 2, 29, 28
"""With positions appended, queries, keys and values are 32 wide."""
CODE = 24
"""The width of the queries and keys from which masks are made."""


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
    """Take each eighth of the channels from another of the eight patches `stride` away."""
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


class Outputs(NamedTuple):
    """Views of the columns of the network's output, or of its gradient. Each has a row a patch."""

    queries: Floats
    keys: Floats
    """(patch, 4 * CODE): one key for each quarter of the patch, row by row."""
    log_distances: Floats
    """(patch, 4): from the patch's centre to the sides of its object's box."""
    bias: Floats
    box_weight: Floats
    confidence_logits: Floats

    @classmethod
    def of(cls, output: Floats) -> "Outputs":
        queries, keys, distances, rest = np.split(output, np.cumsum([CODE, 4 * CODE, 4]), axis=1)
        bias, box_weight, confidence = rest.T
        return cls(queries, keys, distances, bias, box_weight, confidence)


def centres(rows: int, columns: int) -> Floats:
    """Return (patch, 2): the x and y of each patch's centre, in patches."""
    return np.asarray(np.mgrid[:rows, :columns][::-1].reshape(2, -1).T + 0.5, np.float32)


def forward(parameters: Parameters, features: Floats) -> tuple[Floats, Backward]:
    """Map one picture's features (row, column, channel) to (patch, output); see `Outputs`."""
    rows, columns, channels = features.shape
    positions = centres(rows, columns)
    margins = (np.log(np.hstack([positions, [columns, rows] - positions])) - 2).astype(np.float32)
    positions -= np.array([columns / 2, rows / 2], np.float32)

    flat = features.reshape(-1, channels)
    hidden, back_features = linear(parameters, "layers", flat, is_input=True)
    embedding, back_margins = linear(parameters, "margins", margins, is_input=True)
    hidden += embedding
    branches: list[Backward] = []

    def add(update: Floats, back_branch: Backward) -> None:
        np.add(hidden, update, out=hidden)
        if parameters.is_training:  # keeping the activations makes prediction a quarter slower
            branches.append(back_branch)

    for index, stride in enumerate(STRIDES):
        if index == ATTENTION_BEFORE:
            add(*_attention_layer(parameters, hidden, positions))
        add(*_block(parameters, f"blocks.{index}", hidden, (rows, columns), stride))
    normal, back_norm = layer_norm(parameters, "norm", hidden)
    output, back_output = linear(parameters, "output", normal)

    def backward(gradient: Floats) -> Floats:
        gradient = back_norm(back_output(gradient))
        for branch in reversed(branches):
            gradient += branch(gradient)
        back_margins(gradient)
        return back_features(gradient)

    return output, backward


def decode_boxes(log_distances: Floats, grid: tuple[int, int]) -> tuple[Floats, Backward]:
    """Return (patch, 4): each patch's box, in patches, clipped to the picture."""
    limited = log_distances.clip(-3, 4)
    offsets = [-1, -1, 1, 1] * np.exp(limited)
    corners = np.tile(centres(*grid), 2) + offsets
    boxes = corners.clip(0, grid[::-1] * 2)

    def backward(gradient: Floats) -> Floats:
        unclipped = (boxes == corners) & (limited == log_distances)
        return np.asarray(gradient * offsets * unclipped, log_distances.dtype)

    return boxes.astype(log_distances.dtype), backward


def _block(
    parameters: Parameters, name: str, x: Floats, grid: tuple[int, int], stride: int
) -> tuple[Floats, Backward]:
    """A two-layer perceptron on each patch's channels and some of its neighbours'."""
    own, back_norm = layer_norm(parameters, f"{name}.norm", x)
    around = _shifted(own, grid, stride)
    mixed, back_mix = linear(parameters, f"{name}.mix", np.hstack([own, around]))
    update, back_add = linear(parameters, f"{name}.add", np.maximum(mixed, 0, out=mixed))

    def backward(gradient: Floats) -> Floats:
        of_own, of_around = np.split(back_mix(back_add(gradient) * (mixed > 0)), 2, axis=1)
        return back_norm(of_own + _shifted(of_around, grid, -stride))

    return update, backward


def _attention_layer(
    parameters: Parameters, x: Floats, positions: Floats
) -> tuple[Floats, Backward]:
    normal, back_norm = layer_norm(parameters, "attention.norm", x)
    parts, back_parts = linear(parameters, "attention.parts", normal)
    heads = [_attention_head(part, positions) for part in np.split(parts, HEADS, axis=1)]
    update, back_add = linear(parameters, "attention.add", np.hstack([out for out, _ in heads]))

    def backward(gradient: Floats) -> Floats:
        by_head = zip(heads, np.split(back_add(gradient), HEADS, axis=1), strict=True)
        return back_norm(back_parts(np.hstack([back(each) for (_, back), each in by_head])))

    return update, backward


def _attention_head(part: Floats, positions: Floats) -> tuple[Floats, Backward]:
    """Attention whose logits fall with squared distance, at a rate that each patch chooses.

    Beside the mean value it returns the mean offset and the log variance of the attended
    positions, which is nearly a box.
    """
    queries, keys, values, log_rate = np.split(part, np.cumsum([KEY, KEY, VALUE]), axis=1)
    rate = np.exp(np.minimum(log_rate - 3, 0))
    means, back_attention = attention(
        np.hstack([queries / KEY**0.5, 2 * rate * positions, -rate]),
        np.hstack([keys, positions, (positions**2).sum(axis=1, keepdims=True)]),
        np.hstack([values, positions, positions**2]),
    )
    value, middle, squares = np.split(means, [VALUE, VALUE + 2], axis=1)
    variance = np.maximum(squares - middle**2, 0)

    def backward(gradient: Floats) -> Floats:
        of_value, of_offset, of_spread = np.split(gradient, [VALUE, VALUE + 2], axis=1)
        of_variance = of_spread * (variance > 0) / (2 * (variance + 0.1))
        of_means = np.hstack([of_value, of_offset / 2 - 2 * middle * of_variance, of_variance])
        of_queries, of_keys, of_values = np.split(back_attention(of_means), 3, axis=1)
        of_rate = 2 * (of_queries[:, KEY:-1] * positions).sum(axis=1) - of_queries[:, -1]
        of_log_rate = of_rate[:, None] * rate * (log_rate < 3)
        return np.hstack(
            [of_queries[:, :KEY] / KEY**0.5, of_keys[:, :KEY], of_values[:, :VALUE], of_log_rate]
        )

    return np.hstack([value, (middle - positions) / 2, np.log(variance + 0.1) / 2]), backward
