"""The warps that align a query's known cells with each predictor (Doersch et al., appendix A)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from findling.stages.context.pyramid import PATCH, Level, Place
from findling.stages.context.stuff import StuffModel, with_one
from findling.stages.kernels import simd
from findling.stages.kernels.context import rings, warp
from findling.stages.kernels.context.gaussians import Predictors, ThingPrediction, predict_thing
from findling.stages.kernels.context.rings import MARGIN

_INITIAL_VARIANCE = 2.0
_UPDATES_PER_RING_CELL = 200
_PATIENCE = 100


@dataclass(frozen=True)
class WarpParams:
    rigidity: Annotated[float, Field(gt=0, description="λ: the cost of any distortion.")] = 0.1
    affine_rigidity: Annotated[
        float, Field(ge=0, description="λ′: the cost of distortion that is not locally affine.")
    ] = 0.5
    # The paper sweeps all cells, although the energy has changed only near the new ring.
    sweep_depth: Annotated[
        Literal[0, 3, 4],
        BeforeValidator(int),  # `--set` gives text
        Field(description="Realign this near each ring: 3, 4, or 0 for everywhere."),
    ] = 3


@dataclass(frozen=True, eq=False)
class HitView:
    """A hit's pyramid level, mirrored if the hit is, in the layouts that the kernels need."""

    level: Level
    x: int
    y: int
    """The patch's top-left cell in `level`."""
    whitened: NDArray[np.float32]
    """(row, column, 31): the HOG cells after `StuffModel.whiten`."""
    planes: NDArray[np.float32]
    """As `WarpQuery.planes`."""
    cells: NDArray[np.float32]
    """As `Predictors.cells`."""

    @classmethod
    def of(cls, stored: Level, place: Place, stuff: StuffModel) -> "HitView":
        level = stored.mirrored() if place.flip else stored
        x = level.shape[1] - PATCH - place.x if place.flip else place.x
        whitened = stuff.whiten(level.features)
        cells = with_one(level.features).reshape(level.gate.size, -1)
        cells[~level.gate.ravel()] = 0
        return cls(level, x, place.y, whitened, warp.as_planes(whitened), cells)


class Alignment:
    """A query's known cells (the paper's condition region), and their warp to each predictor.

    Cells are flat indices into the query's grid padded by 4 cells; `flatten` and `as_grid` convert.
    At first only the patch is known, and it maps one to one onto each predictor's patch.
    """

    def __init__(
        self,
        whitened: NDArray[np.float32],
        corner: tuple[int, int],
        predictors: Sequence[HitView],
        thing_probs: Sequence[NDArray[np.float32] | None],
    ) -> None:
        """`whitened` is the query's (row, column, 31) cells; `corner` is its patch's (x, y)."""
        self.shape: tuple[int, int] = whitened.shape[0], whitened.shape[1]
        self.stride = self.shape[1] + 2 * MARGIN
        self.unseen = self.flatten(np.ones(self.shape, dtype=bool))
        self.known = np.zeros_like(self.unseen)
        planes = [view.planes for view in predictors]
        self.query, self._warps = warp.new_warps(
            self.flatten(whitened), self.known, self.stride, planes
        )
        self.fields = self._warps.field
        self.predictor_shapes = [view.level.shape for view in predictors]
        self._predictors = _pack(predictors, thing_probs)

        dy, dx = np.divmod(np.arange(PATCH * PATCH), PATCH)
        self.patch = (corner[1] + MARGIN + dy) * self.stride + corner[0] + MARGIN + dx
        covariance = np.array([_INITIAL_VARIANCE, 0, _INITIAL_VARIANCE])
        for field, view in zip(self.fields, predictors, strict=True):
            field[self.patch, :2] = np.column_stack([view.x + dx, view.y + dy])
            field[self.patch, 2:] = *covariance, *covariance / _INITIAL_VARIANCE**2
        self.add(self.patch)

    def flatten(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Return (cell, ...) of (row, column, ...), with zeros in the margin."""
        rows, columns = self.shape
        padded = np.zeros((rows + 2 * MARGIN, self.stride, *grid.shape[2:]), dtype=grid.dtype)
        padded[MARGIN : MARGIN + rows, MARGIN : MARGIN + columns] = grid
        return padded.reshape(-1, *grid.shape[2:])

    def as_grid(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat.reshape(-1, self.stride, *flat.shape[1:])[MARGIN:-MARGIN, MARGIN:-MARGIN]

    def coordinates(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return (cell, 2): x and y in the query's grid."""
        return np.column_stack([cells % self.stride, cells // self.stride]) - MARGIN

    def cell_at(self, point: NDArray[np.float64]) -> int:
        x, y = np.rint(point).astype(int) + MARGIN
        return int(y * self.stride + x)

    def next_ring(self, promising: NDArray[np.bool_]) -> NDArray[np.int64]:
        return rings.next_ring(self.known, self.unseen, promising, self.stride)

    def align(
        self, confidence: NDArray[np.float64], ring: NDArray[np.int64], params: WarpParams
    ) -> None:
        """Optimise every warp, and extend it to `ring`.

        `confidence` weighs the data term of each known cell. Cells near the frontier weigh more.
        """
        to_frontier = rings.distances(self.unseen, self.stride, self.cells)
        self.query.data_weight[self.cells] = confidence * np.maximum(1, 4 - to_frontier)
        swept = self.cells
        if params.sweep_depth:
            swept = swept[rings.distances(self._newest, self.stride, swept) <= params.sweep_depth]
        budget = _UPDATES_PER_RING_CELL * len(ring)
        schedule = warp.Schedule(
            float(params.rigidity), float(params.affine_rigidity), budget, _PATIENCE, 0.0
        )
        warp.optimise_all(self.query, self._warps, swept, schedule)
        rings.extrapolate(self.fields, self.known, self.stride, ring)

    def predict(
        self, cells: NDArray[np.int64], expert_weights: NDArray[np.float64]
    ) -> ThingPrediction:
        return predict_thing(self._predictors, self.fields, cells, expert_weights)

    def add(self, ring: NDArray[np.int64]) -> None:
        self._newest = np.zeros_like(self.known)
        self.known[ring], self._newest[ring], self.unseen[ring] = True, True, False
        self.cells = np.flatnonzero(self.known)

    def set_features(self, whitened: NDArray[np.float32]) -> None:
        """Replace the known cells' features, and clear the cached match probabilities."""
        self.query.whitened[self.cells] = whitened
        self._warps.tiles[:] = self._warps.used[:] = 0


def _pack(
    views: Sequence[HitView], thing_probs: Sequence[NDArray[np.float32] | None]
) -> Predictors:
    shapes = np.array([view.level.shape for view in views])
    sizes, cells = shapes.prod(axis=1), [view.cells for view in views]
    gated = [
        (view.level.gate * (0.5 if thing_prob is None else thing_prob)).ravel()
        for view, thing_prob in zip(views, thing_probs, strict=True)
    ]
    return Predictors(
        np.concatenate(cells, out=simd.zeros(sizes.sum(), cells[0].shape[1])),
        np.concatenate(gated, dtype=np.float32),
        np.column_stack([np.cumsum(sizes) - sizes, shapes]),
    )


def generate(
    predictors: Sequence[HitView], stuff: StuffModel, ring_count: int
) -> tuple[NDArray[np.float32], Alignment]:
    """Generative mode (figure 5): grow the predictors' mean patch by some rings, with no query.

    Each cell is the mean of the cells that it maps to, with equal weight for every predictor. After
    each ring, all cells are regenerated and realigned. Returns the (row, column, 31) HOG features,
    which are 0 where no ring reached, and the warps.
    """
    side = PATCH + 2 * ring_count
    patch = np.mean([view.level.patch(view.x, view.y).features for view in predictors], axis=0)
    blank = np.zeros((side, side, patch.shape[-1]), dtype=np.float32)
    alignment = Alignment(blank, (ring_count, ring_count), predictors, [None] * len(predictors))
    features = alignment.flatten(blank)
    features[alignment.patch] = patch.reshape(PATCH * PATCH, -1)
    for _ in range(ring_count):
        ring = alignment.next_ring(alignment.known)
        alignment.set_features(stuff.whiten(features[alignment.cells]))
        alignment.align(np.ones(len(alignment.cells)), ring, WarpParams(sweep_depth=0))
        alignment.add(ring)
        equal = np.full((len(alignment.cells), len(predictors)), 1 / len(predictors))
        features[alignment.cells] = alignment.predict(alignment.cells, equal).moments[:, -1, :-1]
    return alignment.as_grid(features), alignment
