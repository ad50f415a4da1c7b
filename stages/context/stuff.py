"""The stuff model (Doersch et al., section 3.1): predict a HOG cell from generic texture.

Each of 16 dictionaries is a Gaussian mixture over one half (a "shape") of the diamond of cells
around the predicted cell. Every component also holds a Gaussian over that centre cell.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from findling.stages.context.mixtures import Mixture, responsibilities, with_squares
from findling.stages.context.pyramid import decode
from findling.stages.kernels.context.gaussians import blend_with_surroundings, merge_components
from findling.stages.kernels.context.hog import CHANNELS

RADIUS = 4
DIAMOND = np.array(
    [
        (dx, dy)
        for dy in range(-RADIUS, RADIUS + 1)
        for dx in range(-RADIUS, RADIUS + 1)
        if 1 <= abs(dx) + abs(dy) <= RADIUS
    ]
)
"""(40, 2): offsets x, y from the predicted cell."""
SHAPES = tuple(
    np.flatnonzero(bx * DIAMOND[:, 1] - by * DIAMOND[:, 0] >= 0)
    for bx, by in DIAMOND
    if abs(bx) + abs(by) == RADIUS
)
"""Each half-diamond, as rows of `DIAMOND`."""
DIMENSIONS = max(map(len, SHAPES)) * CHANNELS
"""The number of values in the largest shape. Smaller shapes are padded to it when stored."""
RIDGE = 1e-3
TERMS = 2 * CHANNELS + 1
"""The number of values per known cell in which a log density is linear: x, x² and 1."""

_MEMBERSHIP = np.array([np.isin(np.arange(len(DIAMOND)), shape) for shape in SHAPES], np.float32)
_OWN_TAPS = np.exp(-0.5 * (np.arange(-7, 8) / 4) ** 2)
_MIN_RESPONSIBILITY = 1e-4
_MIN_TRAINING_RESPONSIBILITY = 1e-3
_PRIOR_SAMPLES = 8.0
_ENOUGH_SAMPLES = 128.0


def diamonds(windows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Cut (sample, 9, 9, 32) codes down to (sample, 41, 31): the diamond, and last its centre."""
    x, y = np.vstack([DIAMOND, [0, 0]]).T + RADIUS
    return np.ascontiguousarray(windows[:, y, x, :CHANNELS])


def shape_features(samples: NDArray[np.uint8], shape: int) -> NDArray[np.float32]:
    """Return (sample, dimension): the part of `diamonds` that one dictionary describes."""
    cells = np.take(samples, SHAPES[shape], axis=1)
    return decode(cells).reshape(len(samples), len(SHAPES[shape]) * CHANNELS)


def dictionary(means: NDArray[np.float32], variances: NDArray[np.float32], shape: int) -> Mixture:
    """Return a shape's mixture from its padded (component, 744) arrays."""
    size = len(SHAPES[shape]) * CHANNELS
    return Mixture(means[:, :size], variances[:, :size])


def _centres(samples: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.pad(decode(samples[:, -1]), ((0, 0), (0, 1)), constant_values=1)


def cell_moments(samples: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return (32, 32): the sum of [x, 1][x, 1]ᵀ over the centre cells x of `diamonds`."""
    centres = _centres(samples).astype(np.float64)
    return centres.T @ centres


def centre_moments(samples: NDArray[np.uint8], shape: int, mixture: Mixture) -> NDArray[np.float32]:
    """Return (component, 32, 32): `cell_moments` weighted by each component's responsibilities."""
    powers = with_squares(shape_features(samples, shape))
    assigned = responsibilities(powers, mixture, _MIN_TRAINING_RESPONSIBILITY)
    centres = _centres(samples)
    products = np.einsum("si,sj->sij", centres, centres).reshape(len(samples), -1)
    return np.asarray(assigned @ products).reshape(-1, CHANNELS + 1, CHANNELS + 1)


def gaussians(moments: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Turn (..., 32, 32) sums of [x, 1][x, 1]ᵀ into means and covariances."""
    scaled = moments / moments[..., -1:, -1:]
    means = scaled[..., -1, :-1]
    return means, scaled[..., :-1, :-1] - means[..., :, None] * means[..., None, :]


def shrunk(moments: NDArray[np.float32], cells: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shrink the `centre_moments` of components with little mass towards the global `cell_moments`.

    Heavy components are left alone, since any shrinkage would blur those of regular textures.
    """
    lack = np.maximum(1 - moments[:, -1:, -1:] / _ENOUGH_SAMPLES, 0)
    return np.asarray(moments + _PRIOR_SAMPLES * lack * cells / cells[-1, -1])


@dataclass(frozen=True, eq=False)
class StuffModel:
    means: NDArray[np.float32]
    """(shape, component, 744)."""
    variances: NDArray[np.float32]
    centre_means: NDArray[np.float32]
    """(shape, component, 31)."""
    centre_covariances: NDArray[np.float32]
    """(shape, component, 31, 31), with no ridge."""
    cell_mean: NDArray[np.float32]
    """(31,): the mean over all textured cells."""
    cell_covariance: NDArray[np.float32]
    """(31, 31), with no ridge."""

    def whiten(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Whiten (..., 31) cells by the mean and covariance of all textured cells."""
        whitened = (features - self.cell_mean).reshape(-1, CHANNELS) @ self._cell_root
        return np.asarray(whitened).reshape(features.shape)

    def predict(
        self, terms: NDArray[np.float32], stride: int, cells: NDArray[np.int64]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the mean (cell, 31) and covariance (cell, 31, 31), ridge included, at `cells`.

        `terms` (grid cell, 63) holds `cell_terms` where the grid is known and 0 elsewhere, which
        marginalises those dimensions. The grid has rows of `stride` and a margin of 4. Each cell
        uses the shape that covers most known cells; on ties, the first.
        """
        around = cells[:, None] + DIAMOND @ (1, stride)
        shapes = np.argmax(terms[around, -1] @ _MEMBERSHIP.T, axis=1)
        logs = np.empty((len(cells), self.means.shape[1]))
        for shape in np.unique(shapes):
            rows = np.flatnonzero(shapes == shape)
            seen = terms[around[rows[:, None], SHAPES[shape]]]
            logs[rows] = seen.reshape(len(rows), -1) @ self._tables[shape]
        weights = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -50))
        weights[weights <= _MIN_RESPONSIBILITY * weights.sum(axis=1, keepdims=True)] = 0
        weights /= weights.sum(axis=1, keepdims=True)
        mean, covariance = merge_components(
            weights, shapes, self.centre_means, self.centre_covariances
        )
        covariance += RIDGE * np.eye(CHANNELS)
        return mean, covariance

    @cached_property
    def _cell_root(self) -> NDArray[np.float32]:
        values, vectors = linalg.eigh(self.cell_covariance + RIDGE * np.eye(CHANNELS))
        return np.asarray(vectors / np.sqrt(values) @ vectors.T, dtype=np.float32)

    @cached_property
    def _tables(self) -> list[NDArray[np.float32]]:
        """For each shape, (cell × 63, component): the coefficients of `cell_terms`."""
        tables = []
        for shape, cells in enumerate(SHAPES):
            mixture = dictionary(self.means[shape], self.variances[shape], shape)
            means, variances = (part.T.reshape(len(cells), CHANNELS, -1) for part in mixture)
            variances = variances + np.float32(RIDGE)
            constants = -0.5 * (means**2 / variances + np.log(variances)).sum(1, keepdims=True)
            table = np.concatenate([means / variances, -0.5 / variances, constants], axis=1)
            tables.append(np.ascontiguousarray(table.reshape(len(cells) * TERMS, -1)))
        return tables


def cell_terms(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (cell, 63) of (cell, 31): x, x² and 1."""
    ones = np.ones((len(features), 1), dtype=np.float32)
    return np.concatenate([features, np.square(features), ones], axis=1)


def with_own_texture(
    mean: NDArray[np.float64],
    covariance: NDArray[np.float64],
    terms: NDArray[np.float32],
    stride: int,
    cells: NDArray[np.int64],
    share: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Blend `StuffModel.predict`'s Gaussians with the moments of nearby known cells, by `share`.

    This is not in the paper, whose commonest failure is a texture that the cluster predicts better
    than the dictionaries do. The texture's own cells predict it better still. They are weighted by
    a 15×15 Gaussian of standard deviation 4.
    """
    mean, covariance = mean.copy(), covariance.copy()
    places = np.column_stack([cells % stride, cells // stride])
    grid = terms.reshape(-1, stride, TERMS)
    blend_with_surroundings(mean, covariance, grid, places, _OWN_TAPS, share)
    return mean, covariance + share * RIDGE * np.eye(CHANNELS)
