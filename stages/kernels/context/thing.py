"""The thing model (Doersch et al., section 3.2): predict a cell from the cells it is warped to."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.context.hog import CHANNELS
from findling.stages.kernels.context.warp import MAX_WINDOW_SIDE, Window, window_of
from findling.stages.kernels.jit import kernel, leaf
from findling.stages.kernels.simd import WIDTH

PADDED = 2 * WIDTH
"""Values per cell in `Predictors.cells`: the 31 channels, then the texture gate."""
_NEGLIGIBLE = 1e-5  # share of the whole weight below which a sample is left out of the moments
_PITCH = MAX_WINDOW_SIDE + 2 + WIDTH


class Predictors(NamedTuple):
    cells: NDArray[np.float32]
    """Every predictor's grid in turn, flat (cell, 32). A cell without texture is all 0."""
    thing_probs: NDArray[np.float32]
    """(cell,): π, the probability that a predictor's cell is part of the thing; ½ if unverified."""
    grids: NDArray[np.int64]
    """(predictor, 3): first cell, rows and columns."""


class ThingPrediction(NamedTuple):
    mass: NDArray[np.float64]
    """(cell, predictor): the share of its window that lies on textured cells."""
    expert_means: NDArray[np.float64]
    """(cell, predictor, 31): θ, each predictor's own weighted mean, or 0 where it has no mass."""
    thing_probs: NDArray[np.float64]
    """(cell, predictor): the mean of π over the window, with ½ outside the predictor."""
    mean: NDArray[np.float64]
    """(cell, 31)."""
    covariance: NDArray[np.float64]
    """(cell, 31, 31), with no ridge; 0 where no predictor has mass."""


@leaf
def _window_weights(
    field: NDArray[np.float64], cell: int, window: Window, weights: NDArray[np.float32]
) -> float:
    """Fill `weights`, in rows of `_PITCH`, with the unnormalised Gaussian. Returns its sum."""
    sums = simd.splat(0.0)
    for column in range(0, window[2], WIDTH):
        dx = simd.ramp() + (window[0] + column - field[cell, 0])
        constant, slope = dx * dx * (-0.5 * field[cell, 5]), dx * -field[cell, 6]
        inside = simd.first(window[2] - column)
        for row in range(window[3]):
            dy = window[1] + row - field[cell, 1]
            density = simd.exp(constant + dy * (slope - 0.5 * dy * field[cell, 7])) * inside
            simd.store(weights, row * _PITCH + column, density)
            simd.store(weights, row * _PITCH + column + WIDTH, simd.splat(0.0))  # read, unused
            sums += density
    return simd.total(sums)


@leaf
def _sum_window(
    predictors: Predictors,
    predictor: int,
    window: Window,
    weights: NDArray[np.float32],
    sums: NDArray[np.float32],
) -> tuple[float, float]:
    """Write the window's weighted sum of cells to `sums`. Returns Σ w in the grid, and Σ w π."""
    grids = predictors.grids
    first, rows, columns = grids[predictor, 0], grids[predictor, 1], grids[predictor, 2]
    left, top, width, height = window
    low = high = inside = thing_prob = simd.splat(0.0)
    start, stop = max(left, 0), min(left + width, columns)
    for y in range(max(top, 0), min(top + height, rows)):
        row, at = first + y * columns, (y - top) * _PITCH - left
        row_low = row_high = simd.splat(0.0)
        for x in range(start, stop):
            weight = simd.splat(weights[max(at + x, 0)])
            row_low = row_low + simd.load(predictors.cells, (row + x) * PADDED) * weight
            row_high = row_high + simd.load(predictors.cells, (row + x) * PADDED + WIDTH) * weight
        low, high = low + row_low, high + row_high
        for x in range(start, stop, WIDTH):
            some = simd.load(weights, at + x) * simd.first(stop - x)
            inside = inside + some
            thing_prob = thing_prob + some * simd.load(predictors.thing_probs, row + x)
    simd.store(sums, 0, low)
    simd.store(sums, WIDTH, high)
    return simd.total(inside), simd.total(thing_prob)


@leaf
def _append_samples(
    predictors: Predictors,
    predictor: int,
    window: Window,
    weights: NDArray[np.float32],
    scale: float,
    samples: NDArray[np.float32],
    count: int,
) -> int:
    """Append each cell of some weight w, times √(scale w), to `samples`. Returns the new count."""
    grids = predictors.grids
    first, rows, columns = grids[predictor, 0], grids[predictor, 1], grids[predictor, 2]
    left, top, width, height = window
    floor = _NEGLIGIBLE / scale
    for y in range(max(top, 0), min(top + height, rows)):
        for x in range(max(left, 0), min(left + width, columns)):
            weight = weights[max((y - top) * _PITCH + x - left, 0)]
            if weight > floor:
                root, at = math.sqrt(np.float32(scale * weight)), (first + y * columns + x) * PADDED
                for half in (0, WIDTH):
                    values = simd.load(predictors.cells, at + half)
                    simd.store(samples, count * PADDED + half, values * root)
                count += 1
    return count


@kernel
def predict_thing(
    predictors: Predictors,
    fields: NDArray[np.float64],
    cells: NDArray[np.int64],
    expert_weights: NDArray[np.float64],
) -> ThingPrediction:
    """Fit a Gaussian to the predictor cells that each of the query's `cells` maps to (equation 6).

    `fields` is (predictor, query cell, 8), as `Warp.field`, and `expert_weights` (len(cells),
    predictor) is ω. The query's own features are not used. `predictors.thing_probs` must be 0 on
    cells without texture, and have 16 spare values at its end.
    """
    count, experts = len(cells), len(fields)
    result = ThingPrediction(
        np.zeros((count, experts)),
        np.zeros((count, experts, CHANNELS)),
        np.zeros((count, experts)),
        np.zeros((count, CHANNELS)),
        np.zeros((count, CHANNELS, CHANNELS)),
    )
    weights = np.empty((experts, _PITCH * _PITCH), dtype=np.float32)
    totals = np.empty(experts)
    sums = np.empty(PADDED, dtype=np.float32)
    samples = np.empty(0, dtype=np.float32)
    for k, cell in enumerate(cells):
        mass, area = 0.0, 0
        for i in range(experts):
            window = window_of(fields[i], cell, 0.0)
            area += window[2] * window[3]
            totals[i] = _window_weights(fields[i], cell, window, weights[i])
            inside, thing_prob = _sum_window(predictors, i, window, weights[i], sums)
            result.thing_probs[k, i] = 0.5 + (thing_prob - 0.5 * inside) / totals[i]
            if sums[CHANNELS] > 1e-30:
                result.mass[k, i] = sums[CHANNELS] / totals[i]
                for channel in range(CHANNELS):
                    result.expert_means[k, i, channel] = sums[channel] / sums[CHANNELS]
                mass += expert_weights[k, i] * result.mass[k, i]
        if mass == 0:
            continue
        if len(samples) < area * PADDED:
            samples = np.empty(2 * area * PADDED, dtype=np.float32)
        used = 0
        for i in range(experts):
            if expert_weights[k, i] * result.mass[k, i] > _NEGLIGIBLE * mass:
                window = window_of(fields[i], cell, 0.0)
                scale = expert_weights[k, i] / (totals[i] * mass)
                used = _append_samples(predictors, i, window, weights[i], scale, samples, used)
        rows = samples[: used * PADDED].reshape(used, PADDED)
        moments = np.dot(rows.T, rows)
        inverse = 1 / float(moments[CHANNELS, CHANNELS])
        for a in range(CHANNELS):
            result.mean[k, a] = moments[CHANNELS, a] * inverse
        for a in range(CHANNELS):
            for b in range(CHANNELS):
                centring = result.mean[k, a] * result.mean[k, b]
                result.covariance[k, a, b] = moments[a, b] * inverse - centring
    return result
