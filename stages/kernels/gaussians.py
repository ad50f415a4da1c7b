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
