"""Small full-covariance Gaussians and mixtures of them."""

import math

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel, leaf


@leaf
def _subtract_multiple(
    target: NDArray[np.float64], source: NDArray[np.float64], factor: float
) -> None:
    for k in range(len(target)):
        target[k] -= factor * source[k]


@kernel
def log_densities(
    covariances: NDArray[np.float64], residuals: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return log N(residual; 0, covariance) as (case, point).

    `covariances` is (case, d, d), positive definite, and `residuals` is (case, point, d).
    """
    cases, points, size = residuals.shape
    result = np.empty((cases, points))
    # Elimination on [C | residuals] factors C and solves for every point in the same long rows.
    rows = np.empty((size, size + points))
    for case in range(cases):
        for i in range(size):
            for j in range(size):
                rows[i, j] = covariances[case, i, j]
            for point in range(points):
                rows[i, size + point] = residuals[case, point, i]
        result[case] = -0.5 * size * math.log(2 * math.pi)
        for i in range(size):
            inverse = 1 / rows[i, i]
            for j in range(i + 1, size):
                _subtract_multiple(rows[j], rows[i], rows[i, j] * inverse)
            log_scale = 0.5 * math.log(inverse)
            for point in range(points):
                result[case, point] += log_scale - 0.5 * inverse * rows[i, size + point] ** 2
    return result


@kernel
def merge_components(
    weights: NDArray[np.float64],
    mixtures: NDArray[np.int64],
    means: NDArray[np.float32],
    covariances: NDArray[np.float32],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean (case, d) and covariance (case, d, d) of each case's mixture.

    Case i mixes `means[mixtures[i]]` (component, d) and `covariances[mixtures[i]]`
    (component, d, d) by `weights[i]`, which sum to 1 and are mostly 0.
    """
    size = means.shape[2]
    mean = np.zeros((len(weights), size))
    covariance = np.zeros((len(weights), size, size))
    for case, mixture in enumerate(mixtures):
        components = np.flatnonzero(weights[case])
        for k in components:
            mean[case] += weights[case, k] * means[mixture, k]
        for k in components:
            offset, weight = means[mixture, k] - mean[case], weights[case, k]
            for i in range(size):
                for j in range(size):
                    spread = covariances[mixture, k, i, j] + offset[i] * offset[j]
                    covariance[case, i, j] += weight * spread
    return mean, covariance


@kernel
def blend_with_surroundings(
    mean: NDArray[np.float64],
    covariance: NDArray[np.float64],
    grid: NDArray[np.float32],
    cells: NDArray[np.int64],
    taps: NDArray[np.float64],
    share: float,
) -> None:
    """Mix each Gaussian, in place, with the moments of the known cells around its own.

    `mean` is (case, d), `covariance` (case, d, d) and `cells` (case, 2): x and y. The last axis of
    `grid` (row, column, value) starts with d features and ends in 1 where a cell is known, else 0.
    Known cells weigh `taps[dx] × taps[dy]`, counted from the middle tap, and together `share`.
    Each case needs at least one.
    """
    size, reach, roots = mean.shape[1], len(taps) // 2, np.sqrt(taps).astype(np.float32)
    samples = np.empty((len(taps) ** 2, size + 1), dtype=np.float32)
    for case in range(len(cells)):
        left, top = cells[case, 0] - reach, cells[case, 1] - reach
        count = 0
        for y in range(max(top, 0), min(top + len(taps), grid.shape[0])):
            for x in range(max(left, 0), min(left + len(taps), grid.shape[1])):
                if grid[y, x, -1]:
                    root = roots[x - left] * roots[y - top]
                    for i in range(size):
                        samples[count, i] = root * grid[y, x, i]
                    samples[count, size] = root
                    count += 1
        moments = np.dot(samples[:count].T, samples[:count])
        scale = share / moments[size, size]
        blended = (1 - share) * mean[case] + scale * moments[size, :size]
        for i in range(size):
            for j in range(size):
                own = (1 - share) * (covariance[case, i, j] + mean[case, i] * mean[case, j])
                covariance[case, i, j] = own + scale * moments[i, j] - blended[i] * blended[j]
        mean[case] = blended
