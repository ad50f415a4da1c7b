"""Predict cells by the thing model and by the stuff model, and score the predictions.

A cell is its d features and then a 1, or all 0 if it is to be left out; d + 1 must be a multiple of
the SIMD width. A Gaussian is its moments: the (d + 1, d + 1) weighted mean of the cells' outer
products. Its last row is then the mean, and a mixture's moments are its components' weighted sum.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.context.warp import MAX_WINDOW_SIDE, window_of
from findling.stages.kernels.jit import Doubles, Floats, Integers, kernel, leaf
from findling.stages.kernels.simd import WIDTH

Samples: TypeAlias = tuple[NDArray[np.uint32], Floats]
"""A list of weighted cells: where each starts in a flat array of cells, and its weight."""

RIDGE = 1e-3
"""Added to every variance."""
_NEGLIGIBLE = 1e-5  # share of the whole weight below which a sample is left out of the moments
_MIN_RESPONSIBILITY = 1e-4
_OWN_REACH, _OWN_DEVIATION = 7, 4.0
_OWN_TAPS = np.exp(-0.5 * (np.arange(-_OWN_REACH, _OWN_REACH + 1) / _OWN_DEVIATION) ** 2)


class Predictors(NamedTuple):
    cells: Floats
    """(cell, d + 1): every predictor's grid in turn. Cells without texture are left out."""
    thing_probs: Floats
    """(cell,): π, the probability of thing; ½ in an unverified predictor, and 0 without texture."""
    grids: Integers
    """(predictor, 3): first cell, rows and columns."""


class ThingPrediction(NamedTuple):
    moments: Floats
    """(cell, d + 1, d + 1), or 0 where no predictor has a textured cell in reach."""
    expert_sums: Floats
    """(cell, predictor, d + 1): each predictor's own weighted sum of cells, not normalised."""
    thing_probs: Doubles
    """(cell, predictor): the mean of π over the window, with ½ outside the predictor."""


@leaf
def _moments(cells: Floats, samples: Samples, count: int, size: int, out: Floats) -> None:
    """Write the weighted mean of the samples' outer products. `cells` and `out` are flat.

    BLAS is slow on a result this small, as it spends most of its time in copying the samples.
    """
    starts, weights = samples
    for row in range(0, size, 8):  # eight sums, so that none waits for its last addition
        for column in range(0, row + 1, WIDTH):
            a = b = c = d = e = f = g = h = simd.splat(0.0)
            for k in range(count):
                weighted = simd.load(cells, starts[k] + column) * weights[k]
                at = np.uint32(starts[k] + row)  # unsigned, which spares a check on every index
                a, b = a + weighted * cells[at], b + weighted * cells[at + 1]
                c, d = c + weighted * cells[at + 2], d + weighted * cells[at + 3]
                e, f = e + weighted * cells[at + 4], f + weighted * cells[at + 5]
                g, h = g + weighted * cells[at + 6], h + weighted * cells[at + 7]
            for step, sums in enumerate((a, b, c, d, e, f, g, h)):
                simd.store(out, (row + step) * size + column, sums)
    for row in range(WIDTH, size):
        for column in range(row - row % WIDTH):
            out[column * size + row] = out[row * size + column]
    _normalise(out)


@leaf
def _normalise(moments: Floats) -> None:
    scale = np.float32(1) / moments[-1]
    for k in range(len(moments)):
        moments[k] *= scale


@leaf
def _list_window(
    predictors: Predictors,
    predictor: int,
    field: Doubles,
    cell: int,
    samples: Samples,
    count: int,
) -> tuple[int, float, float]:
    """Append the predictor's cells that `cell` maps to, weighted by its unnormalised Gaussian.

    Returns the new count, the Gaussian's sum with the part outside the predictor, and the mean π.
    """
    (starts, weights), grids, size = samples, predictors.grids, predictors.cells.shape[1]
    first, rows, columns = grids[predictor, 0], grids[predictor, 1], grids[predictor, 2]
    left, top, width, height = window_of(field, cell, 0.0)
    sums, above_half = simd.splat(0.0), 0.0
    for x in range(left, left + width, WIDTH):
        dx, inside = simd.ramp() + (x - field[cell, 0]), simd.first(left + width - x)
        constant, slope = dx * dx * (-0.5 * field[cell, 5]), dx * -field[cell, 6]
        start, stop = max(x, 0), min(x + WIDTH, left + width, columns)
        for y in range(top, top + height):
            dy = y - field[cell, 1]
            density = simd.exp(constant + dy * (slope - 0.5 * dy * field[cell, 7])) * inside
            sums += density
            for column in range(start, stop if 0 <= y < rows else start):
                theirs, weight = np.uint32(first + y * columns + column), density[column - x]
                starts[np.uint32(count)], weights[np.uint32(count)] = theirs * size, weight
                above_half += weight * (predictors.thing_probs[theirs] - 0.5)
                count += 1
    return count, simd.total(sums), 0.5 + above_half / simd.total(sums)


@kernel
def predict_thing(
    predictors: Predictors,
    fields: Doubles,
    cells: Integers,
    expert_weights: Doubles,
) -> ThingPrediction:
    """Fit a Gaussian to the predictor cells that each of the query's `cells` maps to (equation 6).

    `fields` is (predictor, query cell, 8), as `Warp.field`, and `expert_weights` (len(cells),
    predictor) is ω. The query's own features are not used.
    """
    experts, flat, size = len(fields), predictors.cells.ravel(), predictors.cells.shape[1]
    moments = np.zeros((len(cells), size, size), dtype=np.float32)
    expert_sums = np.empty((len(cells), experts, size), dtype=np.float32)
    thing_probs, scales = np.empty((len(cells), experts)), np.empty(experts)
    room = experts * MAX_WINDOW_SIDE**2
    samples = starts, weights = np.empty(room, np.uint32), np.empty(room, np.float32)
    ends = np.zeros(experts + 1, dtype=np.uint32)
    for k, cell in enumerate(cells):
        mass = 0.0
        for i in range(experts):
            ends[i + 1], total, thing_probs[k, i] = _list_window(
                predictors, i, fields[i], cell, samples, int(ends[i])
            )
            for column in range(0, size, WIDTH):
                sums = simd.splat(0.0)
                for sample in range(ends[i], ends[i + 1]):
                    sums += simd.load(flat, starts[sample] + column) * weights[sample]
                simd.store(expert_sums[k, i], column, sums)
            scales[i] = expert_weights[k, i] / total
            mass += scales[i] * expert_sums[k, i, -1]
        if mass == 0:
            continue
        kept = np.uint64(0)
        for i in range(experts):
            scale = scales[i] / mass
            for sample in range(ends[i], ends[i + 1]):
                weight = min(scale * weights[sample], 1.0)  # only cells that are all 0 exceed 1
                starts[kept], weights[kept] = starts[sample], weight
                kept += np.uint64(weight > _NEGLIGIBLE)
        _moments(flat, samples, int(kept), size, moments[k].ravel())
    return ThingPrediction(moments, expert_sums, thing_probs)


@kernel
def own_texture(seen: Floats, stride: int, cells: Integers) -> Floats:
    """Return the moments of the `seen` (cell, d + 1) cells near each of `cells`.

    They are weighted by a 15×15 Gaussian of standard deviation 4. The grid has rows of `stride`.
    """
    size, side = seen.shape[1], len(_OWN_TAPS)
    moments = np.empty((len(cells), size, size), dtype=np.float32)
    samples = starts, weights = np.empty(side**2, np.uint32), np.empty(side**2, np.float32)
    for k, cell in enumerate(cells):
        left, top, count = cell % stride - _OWN_REACH, cell // stride - _OWN_REACH, 0
        for y in range(max(top, 0), min(top + side, len(seen) // stride)):
            for x in range(max(left, 0), min(left + side, stride)):
                starts[count] = (y * stride + x) * size
                weights[count] = _OWN_TAPS[x - left] * _OWN_TAPS[y - top]
                count += seen[y * stride + x, -1] > 0
        _moments(seen.ravel(), samples, count, size, moments[k].ravel())
    return moments


@kernel
def predict_mixtures(
    terms: Floats, mixtures: Integers, coefficients: Floats, components: Floats
) -> Floats:
    """Return each case's mix of `components` (mixture, component, d + 1, d + 1).

    Case i weighs component k by the softmax of `terms[i] @ coefficients[mixtures[i], k]`. A mixture
    has only a few cases, so reading its coefficients takes most of the time: that is done once.
    """
    count, size = components.shape[1:3]
    logs = np.empty((len(terms), count), dtype=np.float32)
    for mixture in range(len(components)):
        rows = np.flatnonzero(mixtures == mixture)
        for k in range(count):
            for row in rows:
                logs[row, k] = _dot(terms, int(row), coefficients, mixture * count + k)
    moments = np.zeros((len(terms), size, size), dtype=np.float32)
    for case, mixture in enumerate(mixtures):
        weights = np.exp(np.maximum(logs[case] - logs[case].max(), np.float32(-50)))
        for j in np.flatnonzero(weights > _MIN_RESPONSIBILITY * weights.sum()):
            _add_multiple(moments[case].ravel(), components[mixture, j].ravel(), weights[j])
        _normalise(moments[case].ravel())
    return moments


@leaf
def _dot(a: Floats, a_row: int, b: Floats, b_row: int) -> float:
    length = a.shape[-1]
    i, j, even, odd = a_row * length, b_row * length, simd.splat(0.0), simd.splat(0.0)
    for k in range(0, length, 2 * WIDTH):  # two sums, so that neither waits for its last addition
        even += simd.load(a, i + k) * simd.load(b, j + k)
        odd += simd.load(a, i + k + WIDTH) * simd.load(b, j + k + WIDTH)
    return simd.total(even + odd)


@leaf
def _add_multiple(target: NDArray[np.floating], source: NDArray[np.floating], by: float) -> None:
    for k in range(len(target)):
        target[k] += by * source[k]


@kernel
def log_densities(moments: Floats, points: Floats) -> Doubles:
    """Return (case, point): the log density of `points` (case, point, d), with the ridge added."""
    cases, count, size = points.shape
    result = np.full((cases, count), -0.5 * size * math.log(2 * math.pi))
    # Elimination on [C | residuals] factors C and solves for every point in the same long rows.
    rows = np.empty((size, size + count))
    for case in range(cases):
        mean = moments[case, size].astype(np.float64)
        for i in range(size):
            for j in range(size):
                rows[i, j] = moments[case, i, j] - mean[i] * mean[j] + RIDGE * (i == j)
            for point in range(count):
                rows[i, size + point] = points[case, point, i] - mean[i]
        for i in range(size):
            inverse = 1 / rows[i, i]
            for j in range(i + 1, size):
                _add_multiple(rows[j], rows[i], -rows[i, j] * inverse)
            log_scale = 0.5 * math.log(inverse)
            for point in range(count):
                result[case, point] += log_scale - 0.5 * inverse * rows[i, size + point] ** 2
    return result
