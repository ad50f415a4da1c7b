"""The stuff model (Doersch et al., section 3.1): predict a HOG cell from generic texture.

Each of 16 dictionaries is a Gaussian mixture over one half (a "shape") of the diamond of cells
around the predicted cell. Every component also holds a Gaussian over that centre cell.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from findling.stages.kernels import simd
from findling.stages.kernels.context.gaussians import RIDGE, predict_mixtures
from findling.stages.kernels.context.hog import CHANNELS
from findling.storage_schemas.schemas.context import STUFF_MODEL
from findling.storage_schemas.schemas.spec import Floats, Integers
from findling.storage_schemas.tables import Table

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
_SHAPE_CELLS = max(map(len, SHAPES))
DIMENSIONS = _SHAPE_CELLS * CHANNELS
"""The number of values in the largest shape. Smaller shapes are padded to it when stored."""

_PADDED_SHAPES = np.array([np.resize(shape, _SHAPE_CELLS) for shape in SHAPES])
_MEMBERSHIP = np.array([np.isin(np.arange(len(DIAMOND)), shape) for shape in SHAPES], np.float32)


@dataclass(frozen=True, eq=False)
class StuffModel:
    means: Floats
    """(shape, component, 744)."""
    variances: Floats
    centre_means: Floats
    """(shape, component, 31)."""
    centre_covariances: Floats
    """(shape, component, 31, 31), with no ridge."""
    cell_mean: Floats
    """(31,): the mean over all textured cells."""
    cell_covariance: Floats
    """(31, 31), with no ridge."""

    @classmethod
    def read(cls, table: Table) -> "StuffModel":
        return cls(*map(table[0].read, STUFF_MODEL))

    def whiten(self, features: Floats) -> Floats:
        """Whiten (..., 31) cells by the mean and covariance of all textured cells."""
        whitened = (features - self.cell_mean).reshape(-1, CHANNELS) @ self._cell_root
        return np.asarray(whitened).reshape(features.shape)

    def predict(self, seen: Floats, stride: int, cells: Integers) -> Floats:
        """Return the moments (cell, 32, 32) of the Gaussians predicted for `cells`.

        `seen` (grid cell, 32) is `with_one` where the grid is known and 0 elsewhere, which
        marginalises those dimensions. The grid has rows of `stride` and a margin of 4. Each cell
        uses the shape that covers most known cells; on ties, the first.
        """
        around = cells[:, None] + DIAMOND @ (1, stride)
        shapes = np.argmax(seen[around, -1] @ _MEMBERSHIP.T, axis=1)
        values = seen[np.take_along_axis(around, _PADDED_SHAPES[shapes], axis=1)]
        terms = simd.zeros(len(cells), 2 * values[0].size)
        np.concatenate(
            [values, np.square(values)], axis=1, out=terms.reshape(len(cells), -1, CHANNELS + 1)
        )
        return predict_mixtures(terms, shapes, self._coefficients, self._components)

    @cached_property
    def _cell_root(self) -> Floats:
        values, vectors = linalg.eigh(self.cell_covariance + RIDGE * np.eye(CHANNELS))
        return np.asarray(vectors / np.sqrt(values) @ vectors.T, dtype=np.float32)

    @cached_property
    def _coefficients(self) -> Floats:
        """(shape, component, term): a log density is linear in the cells and their squares."""
        count = self.means.shape[1]
        table = simd.zeros(len(SHAPES), count, 2, _SHAPE_CELLS, CHANNELS + 1)
        for shape, cells in enumerate(SHAPES):
            means = self.means[shape].reshape(count, -1, CHANNELS)
            variances = self.variances[shape].reshape(means.shape) + np.float32(RIDGE)
            table[shape, ..., :-1] = np.stack([means / variances, -0.5 / variances], axis=1)
            table[shape, :, 0, :, -1] = -0.5 * (means**2 / variances + np.log(variances)).sum(-1)
            table[shape, :, :, len(cells) :] = 0
        return table.reshape(len(SHAPES), count, -1)

    @cached_property
    def _components(self) -> Floats:
        means = with_one(self.centre_means)
        moments = means[..., :, None] * means[..., None, :]
        moments[..., :-1, :-1] += self.centre_covariances
        return moments


def with_one(features: Floats) -> Floats:
    """Return (..., 32): the features and then a 1, whose outer products are moments."""
    return np.concatenate([features, np.ones_like(features[..., :1])], axis=-1)
