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
from findling.stages.kernels.transformer import Levels, Sums
from findling.storage_schemas.schemas.spec import Bytes, Floats

SCORES_AT_ONCE = 100_000
"""So that they stay in a core's own cache."""
_NO_NORM = np.zeros((0, 0), np.float32)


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

    def embed(self, patches: Bytes, tokens: Floats) -> None:
        """Add the embeddings of (patch, value) pixels to `tokens`."""
        # The weights for the padding are 0, and repeats do not widen a range.
        values = np.pad(patches, [(0, 0), (0, -patches.shape[1] % simd.WIDTH)], "edge")
        kernels.accumulate(*self._product(0, values.astype(np.float32)), tokens)

    def run(self, tokens: Floats, layers: range) -> None:
        """Pass (image, token, channel) through these layers, in place."""
        flat = tokens.reshape(-1, tokens.shape[2])
        for layer in layers:
            into, out_of, up, down = range(4 * layer + 1, 4 * layer + 5)
            parts = self._product(into, flat, self._norms[2 * layer])
            attended = self._attend(*parts, *tokens.shape[:2])
            kernels.accumulate(*self._product(out_of, attended), flat)
            sums, ranges, terms = self._product(up, flat, self._norms[2 * layer + 1])
            hidden = np.empty(sums.shape, self._unsigned)
            kernels.activate(sums, ranges, terms, hidden)
            sums = _multiply(self._dense[down], x=hidden)
            kernels.accumulate(sums, ranges, self._terms[down], flat)

    def normalise(self, tokens: Floats, layer: int, out: Floats, column: int = 0) -> None:
        """Write (token, channel) as this layer would see them, or past the last as the output."""
        kernels.normalise(tokens, self._norms[2 * layer], self._epsilon, out, column)

    def _product(
        self, number: int, values: Floats, norm: Floats = _NO_NORM
    ) -> tuple[Sums, Floats, Floats]:
        levels, ranges = np.empty(values.shape, self._unsigned), np.empty((len(values), 2), "f4")
        kernels.quantise(values, norm, self._epsilon, levels, ranges)
        return _multiply(self._dense[number], x=levels), ranges, self._terms[number]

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
            kernels.softmax(
                scores, own_ranges[some], steps[0, some], steps[1, some], dither, weights
            )
            means = _multiply(self._weigh, x=weights, y=pairs[1, some])
            kernels.join_heads(means, own_ranges[some], first, attended)
        return attended


@functools.lru_cache(32)
def _dither(count: int) -> Floats:
    """The golden ratio spreads any run of neighbours evenly over a level."""
    return np.asarray(0.99 * (np.arange(count) * 0.618034 % 1 - 0.5), np.float32)


def _multiply(session: Any, **factors: Levels) -> Sums:
    return np.asarray(session.run(None, factors)[0])
