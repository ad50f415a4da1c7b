"""What a transformer computes between its matrix products, each in one pass over the tokens.

A product takes rows of `levels`, from 0 to 255, which stand for `level * step + least`. `ranges`
is (row, 2): each row's step and least value. The product's `sums` come back with `terms`, which is
(3, column): the step of each column of weights, their total, and the bias. Levels are rounded only
if their array holds integers. Every width is a multiple of `simd.WIDTH`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.jit import Floats, kernel, leaf

Levels = NDArray[Any]
Sums = NDArray[Any]

SIGNED_LIMIT = 63
"""Keys and values have 7 bits, as weights do."""
PEAK = 254
TINY, HUGE = 1e-12, 1e30
GELU = (-2.3011211, -0.1067759, 1.0142688e-3)
"""Minus log₂ of the normal distribution's odds, in odd powers, from -8 to 8."""


@kernel
def normalise(tokens: Floats, norm: Floats, epsilon: float, out: Floats, column: int) -> None:
    """Layer normalisation, into `out` from this column on. `norm` is (2, channel): weight, bias."""
    for row in range(len(tokens)):
        _normalise(tokens, row, norm, epsilon, out, row * out.shape[1] + column)


@kernel
def quantise(values: Floats, norm: Floats, epsilon: float, levels: Levels, ranges: Floats) -> None:
    """Normalise first, unless `norm` is empty."""
    normal = np.empty(values.shape[1], np.float32)
    for row in range(len(values)):
        if len(norm):
            _normalise(values, row, norm, epsilon, normal, 0)
            _quantise(normal, 0, levels, ranges, row)
        else:
            _quantise(values, row * values.shape[1], levels, ranges, row)


@kernel
def accumulate(sums: Sums, ranges: Floats, terms: Floats, tokens: Floats) -> None:
    """Add a product to `tokens`."""
    rows, width = sums.shape
    for row in range(rows):
        step, least = ranges[row, 0], ranges[row, 1]
        for at in range(0, width, simd.WIDTH):
            update = _product(sums, row * width, at, step, least, terms)
            simd.store(tokens, row * width + at, simd.load(tokens, row * width + at) + update)


@kernel
def activate(sums: Sums, ranges: Floats, terms: Floats, levels: Levels) -> None:
    """Quantise the GELU of a product. The new `ranges` replace the old."""
    rows, width = sums.shape
    values = np.empty(width, np.float32)
    for row in range(rows):
        step, least = ranges[row, 0], ranges[row, 1]
        for at in range(0, width, simd.WIDTH):
            x = _product(sums, row * width, at, step, least, terms)
            near = simd.maximum(simd.minimum(x, simd.splat(8)), simd.splat(-8))
            square = near * near
            odds = simd.rough_exp2(near * (GELU[0] + square * (GELU[1] + square * GELU[2])))
            simd.store(values, at, x / (1 + odds))
        _quantise(values, 0, levels, ranges, row)


@kernel
def split_heads(
    sums: Sums,
    ranges: Floats,
    terms: Floats,
    queries: Levels,
    query_ranges: Floats,
    pairs: Levels,
    pair_steps: Floats,
) -> None:
    """Quantise a product's three thirds, each token of each head by itself.

    `queries` is (image × head, token, channel), and `query_ranges` likewise. `pairs` holds the keys
    and then the values, as (2, image × head, padded token, channel) levels around 0. `pair_steps`
    is (2, image × head, 2, padded token): the step and the total of each.
    """
    (rows, width), (_, count, size) = sums.shape, queries.shape
    _, groups, padded, _ = pairs.shape
    heads, values = width // 3 // size, np.empty(width, np.float32)
    flat_queries, flat_ranges = queries.reshape(-1, size), query_ranges.reshape(-1, 2)
    for row in range(rows):
        step, least = ranges[row, 0], ranges[row, 1]
        for at in range(0, width, simd.WIDTH):
            simd.store(values, at, _product(sums, row * width, at, step, least, terms))
        for head in range(heads):
            group, token = row // count * heads + head, row % count
            _quantise(values, head * size, flat_queries, flat_ranges, group * count + token)
            for part in range(2):
                start = ((part + 1) * heads + head) * size
                low, high = _extremes(values, start, size)
                own = max(-low, high, TINY) / SIGNED_LIMIT
                place, total = ((part * groups + group) * padded + token) * size, simd.splat(0)
                for at in range(0, size, simd.WIDTH):
                    simd.store(pairs, place + at, simd.load(values, start + at) * (1 / own))
                    total = total + simd.load(pairs, place + at)
                pair_steps[part, group, 0, token] = own
                pair_steps[part, group, 1, token] = own * simd.total(total)


@kernel
def softmax(
    sums: Sums, ranges: Floats, keys: Floats, values: Floats, dither: Floats, levels: Levels
) -> None:
    """Turn (group, token, padded token) products of queries and keys, in bits, into weights for
    the values' levels. `keys` and `values` are their `pair_steps`. New steps replace the queries'.

    Most weights are less than a level, and together they matter: `dither` keeps their total.
    """
    groups, count, padded = sums.shape
    terms, inverses = np.empty((3, padded), np.float32), np.zeros(padded, np.float32)
    logits = np.empty(padded, np.float32)
    for group in range(groups):
        for token in range(padded):
            own = max(values[group, 0, token], TINY)
            terms[0, token], terms[1, token] = keys[group, 0, token], keys[group, 1, token]
            terms[2, token] = math.log2(own) if token < count else -HUGE
            inverses[token] = (token < count) / own
        for token in range(count):
            start = (group * count + token) * padded
            step, least = ranges[group, token, 0], ranges[group, token, 1]
            peaks, total = simd.splat(-HUGE), simd.splat(0)
            for at in range(0, padded, simd.WIDTH):
                logit = _product(sums, start, at, step, least, terms)
                simd.store(logits, at, logit)
                peaks = simd.maximum(peaks, logit)
            peak = simd.peak(peaks)
            for at in range(0, padded, simd.WIDTH):
                weight = simd.rough_exp2(
                    simd.maximum(simd.load(logits, at) - peak, simd.splat(-60))
                )
                total = total + weight * simd.load(inverses, at)
                simd.store(levels, start + at, weight * PEAK + simd.load(dither, at))
            ranges[group, token, 0] = 1 / (PEAK * simd.total(total))


@kernel
def join_heads(sums: Sums, ranges: Floats, first: int, attended: Floats) -> None:
    """Put the attended values of the groups from `first` on in (image × token, channel)."""
    (groups, count, size), width = sums.shape, attended.shape[1]
    for group in range(groups):
        image, head = divmod(first + group, width // size)
        for token in range(count):
            start, place = (group * count + token) * size, (image * count + token) * width
            for at in range(0, size, simd.WIDTH):
                value = simd.load(sums, start + at) * ranges[group, token, 0]
                simd.store(attended, place + head * size + at, value)


@leaf
def _product(sums: Sums, row: int, at: int, step: Any, least: Any, terms: Floats) -> simd.Lanes:
    width = terms.shape[1]
    rest = simd.load(terms, width + at) * least + simd.load(terms, 2 * width + at)
    product: simd.Lanes = simd.load(sums, row + at) * step * simd.load(terms, at) + rest
    return product


@leaf
def _normalise(
    tokens: Floats, row: int, norm: Floats, epsilon: float, out: Floats, to: int
) -> None:
    width, sums, squares = tokens.shape[1], simd.splat(0), simd.splat(0)
    for at in range(row * width, (row + 1) * width, simd.WIDTH):
        x = simd.load(tokens, at)
        sums, squares = sums + x, squares + x * x
    mean = simd.total(sums) / width
    scale = 1 / math.sqrt(max(simd.total(squares) / width - mean * mean, 0) + epsilon)
    for at in range(0, width, simd.WIDTH):
        normal = (simd.load(tokens, row * width + at) - mean) * scale
        simd.store(out, to + at, normal * simd.load(norm, at) + simd.load(norm, width + at))


@leaf
def _extremes(values: Floats, start: int, width: int) -> tuple[float, float]:
    low = high = simd.load(values, start)
    for at in range(start + simd.WIDTH, start + width, simd.WIDTH):
        own = simd.load(values, at)
        low, high = simd.minimum(low, own), simd.maximum(high, own)
    return -simd.peak(0 - low), simd.peak(high)


@leaf
def _quantise(values: Floats, start: int, levels: Levels, ranges: Floats, row: int) -> None:
    width = levels.shape[1]
    low, high = _extremes(values, start, width)
    step = max(high - low, TINY) / 255
    ranges[row, 0], ranges[row, 1] = step, low
    for at in range(0, width, simd.WIDTH):
        simd.store(levels, row * width + at, (simd.load(values, start + at) - low) * (1 / step))
