"""DINOv2's transformer layers (Oquab et al. 2023; with registers, Darcet et al. 2023).

ONNX Runtime computes the matrix products, attention's too, and kernels do all that lies between.
Each token has a scale of its own, since a few are far larger than the rest.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from findling.stages.backbone import sessions
from findling.stages.kernels import simd
from findling.stages.kernels import transformer as kernels
from findling.stages.kernels.transformer import Floats, Levels, Sums

SCORES_AT_ONCE = 100_000
"""So that they stay in a core's own cache."""


class Transformer:
    def __init__(
        self, config: Mapping[str, Any], graphs: Sequence[Path | bytes], arrays: sessions.Tensors
    ) -> None:
        """`graphs` and `arrays` are from `conversion.convert`."""
        self._scores, self._weigh, *self._dense = map(sessions.open_session, graphs)
        self._heads, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._terms = [arrays[f"terms{number}"] for number in range(len(self._dense))]
        self._norms = arrays["norms"]
        self._is_rounded = self._weigh.get_inputs()[0].type == "tensor(uint8)"
        self._unsigned = np.uint8 if self._is_rounded else np.float32

    def run(self, tokens: Floats, layers: range) -> None:
        """Pass (image, token, channel) through these layers, in place."""
        flat = tokens.reshape(-1, tokens.shape[2])
        ranges = np.empty((len(flat), 2), np.float32)

        def product(session: Any, values: Floats, norm: Floats) -> Sums:
            levels = np.empty(values.shape, self._unsigned)
            kernels.quantise(values, norm, self._epsilon, levels, ranges)
            return _multiply(session, x=levels)

        for layer in layers:
            into, out_of, up, down = self._dense[4 * layer :][:4]
            terms, (first, second) = self._terms[4 * layer :], self._norms[2 * layer :][:2]
            attended = self._attend(product(into, flat, first), ranges, terms[0], *tokens.shape[:2])
            kernels.accumulate(product(out_of, attended, first[:0]), ranges, terms[1], flat)
            sums = product(up, flat, second)
            hidden = np.empty(sums.shape, self._unsigned)
            kernels.activate(sums, ranges, terms[2], hidden)
            kernels.accumulate(_multiply(down, x=hidden), ranges, terms[3], flat)

    def normalise(self, tokens: Floats, layer: int, out: Floats, column: int = 0) -> None:
        """Write (token, channel) as this layer would see them, or past the last as the output."""
        kernels.normalise(tokens, self._norms[2 * layer], self._epsilon, out, column)

    def _attend(self, sums: Sums, ranges: Floats, terms: Floats, images: int, count: int) -> Floats:
        attended = np.empty((len(sums), sums.shape[1] // 3), np.float32)
        groups, size = images * self._heads, attended.shape[1] // self._heads
        padded = count + -count % simd.WIDTH
        queries = np.empty((groups, count, size), self._unsigned)
        own_ranges = np.empty((groups, count, 2), np.float32)
        pairs = np.zeros((2, groups, padded, size), np.int8 if self._is_rounded else np.float32)
        steps = np.zeros((2, groups, 2, padded), np.float32)
        kernels.split_heads(sums, ranges, terms, queries, own_ranges, pairs, steps)
        dither = _dither(padded) * self._is_rounded
        at_once = max(SCORES_AT_ONCE // count**2, 1)
        for first in range(0, groups, at_once):
            some = slice(first, first + at_once)
            scores = _multiply(self._scores, x=queries[some], y=pairs[0, some])
            weights = np.empty(scores.shape, self._unsigned)
            kernels.softmax(scores, own_ranges[some], *steps[:, some], dither, weights)
            means = _multiply(self._weigh, x=weights, y=pairs[1, some])
            kernels.join_heads(means, own_ranges[some], first, attended)
        return attended


@functools.lru_cache(32)
def _dither(count: int) -> Floats:
    """The golden ratio spreads any run of neighbours evenly over a level."""
    return np.asarray(0.99 * (np.arange(count) * 0.618034 % 1 - 0.5), np.float32)


def _multiply(session: Any, **factors: Levels) -> Sums:
    return np.asarray(session.run(None, factors)[0])
