"""The warps that align a query's known cells with each predictor (Doersch et al., appendix A)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from findling.stages.context.pyramid import PATCH, Level, Place
from findling.stages.context.stuff import StuffModel, with_one
from findling.stages.kernels import simd
from findling.stages.kernels.context import rings, warp
from findling.stages.kernels.context.gaussians import Predictors, predict_thing
from findling.stages.kernels.context.rings import MARGIN
from findling.storage_schemas.schemas.spec import Array, Doubles, Floats, Integers

_INITIAL_VARIANCE = 2.0
_UPDATES_PER_RING_CELL = 200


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


class HitView:
    """A hit's pyramid level, mirrored if the hit is, in the layouts that the kernels need."""

    def __init__(self, stored: Level, place: Place, stuff: StuffModel) -> None:
        self.level = level = stored.mirrored() if place.flip else stored
        self.x = level.shape[1] - PATCH - place.x if place.flip else place.x
        self.y = place.y
        """With `x`, the patch's top-left cell in `level`."""
        self.whitened = stuff.whiten(level.features)
        self.planes = warp.as_planes(self.whitened)
        self.cells = with_one(level.features).reshape(level.gate.size, -1)
        """As `Predictors.cells`."""
        self.cells[~level.gate.ravel()] = 0


class Alignment:
    """A query's known cells (the paper's condition region), and their warp to each predictor.

    Cells are flat indices into the query's grid padded by 4 cells; `flatten` and `as_grid` convert.
    At first only the patch is known, and it maps one to one onto each predictor's patch.
    """

    def __init__(
        self,
        whitened: Floats,
        corner: tuple[int, int],
        predictors: Sequence[HitView],
        thing_probs: Sequence[Floats | None],
    ) -> None:
        """`whitened` is the query's (row, column, 31) cells; `corner` is its patch's (x, y)."""
        self.shape: tuple[int, int] = whitened.shape[0], whitened.shape[1]
        self.stride = self.shape[1] + 2 * MARGIN
        self.unseen = self.flatten(np.ones(self.shape, dtype=bool))
        self.known = np.zeros_like(self.unseen)
        query, planes = self.flatten(whitened), [view.planes for view in predictors]
        self.query, self.warps = warp.new_warps(query, self.known, self.stride, planes)
        self.fields = self.warps.field
        self.predictor_shapes = np.array([view.level.shape for view in predictors])
        sizes, cells = self.predictor_shapes.prod(axis=1), [view.cells for view in predictors]
        gated = [
            (view.level.gate * (0.5 if thing_prob is None else thing_prob)).ravel()
            for view, thing_prob in zip(predictors, thing_probs, strict=True)
        ]
        self.predictors = Predictors(
            np.concatenate(cells, out=simd.zeros(sizes.sum(), cells[0].shape[1])),
            np.concatenate(gated, dtype=np.float32),
            np.column_stack([np.cumsum(sizes) - sizes, self.predictor_shapes]),
        )

        dy, dx = np.divmod(np.arange(PATCH * PATCH), PATCH)
        self.patch = (corner[1] + MARGIN + dy) * self.stride + corner[0] + MARGIN + dx
        covariance = np.array([_INITIAL_VARIANCE, 0, _INITIAL_VARIANCE])
        for field, view in zip(self.fields, predictors, strict=True):
            field[self.patch, :2] = np.column_stack([view.x + dx, view.y + dy])
            field[self.patch, 2:] = *covariance, *covariance / _INITIAL_VARIANCE**2
        self.add(self.patch)

    def flatten(self, grid: Array) -> Array:
        """Return (cell, ...) of (row, column, ...), with zeros in the margin."""
        rows, columns = self.shape
        padded = np.zeros((rows + 2 * MARGIN, self.stride, *grid.shape[2:]), dtype=grid.dtype)
        padded[MARGIN : MARGIN + rows, MARGIN : MARGIN + columns] = grid
        return padded.reshape(-1, *grid.shape[2:])

    def as_grid(self, flat: Array) -> Array:
        return flat.reshape(-1, self.stride, *flat.shape[1:])[MARGIN:-MARGIN, MARGIN:-MARGIN]

    def coordinates(self, cells: Integers) -> Integers:
        """Return (cell, 2): x and y in the query's grid."""
        return np.column_stack([cells % self.stride, cells // self.stride]) - MARGIN

    def cell_at(self, point: Doubles) -> int:
        x, y = np.rint(point).astype(int) + MARGIN
        return int(y * self.stride + x)

    def align(self, confidence: Doubles, ring: Integers, params: WarpParams) -> None:
        """Optimise every warp, and extend it to `ring`.

        `confidence` weighs the data term of each known cell. Cells near the frontier weigh more.
        """
        to_frontier = rings.distances(self.unseen, self.stride, self.cells)
        self.query.data_weight[self.cells] = confidence * np.maximum(1, 4 - to_frontier)
        swept = self.cells
        if params.sweep_depth:
            swept = swept[rings.distances(self._newest, self.stride, swept) <= params.sweep_depth]
        budget = _UPDATES_PER_RING_CELL * len(ring)
        schedule = warp.Schedule(float(params.rigidity), float(params.affine_rigidity), budget)
        warp.optimise_all(self.query, self.warps, swept, schedule)
        rings.extrapolate(self.fields, self.known, self.stride, ring)

    def add(self, ring: Integers) -> None:
        self._newest = np.zeros_like(self.known)
        self.known[ring], self._newest[ring], self.unseen[ring] = True, True, False
        self.cells = np.flatnonzero(self.known)


def generate(
    predictors: Sequence[HitView], stuff: StuffModel, ring_count: int
) -> tuple[Floats, Alignment]:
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
        ring = rings.next_ring(alignment.known, alignment.unseen, alignment.known, alignment.stride)
        alignment.query.whitened[alignment.cells] = stuff.whiten(features[alignment.cells])
        alignment.warps.tiles[:] = alignment.warps.used[:] = 0  # the cached matches are now stale
        alignment.align(np.ones(len(alignment.cells)), ring, WarpParams(sweep_depth=0))
        alignment.add(ring)
        equal = np.full((len(alignment.cells), len(predictors)), 1 / len(predictors))
        thing = predict_thing(alignment.predictors, alignment.fields, alignment.cells, equal)
        features[alignment.cells] = thing.moments[:, -1, :-1]
    return alignment.as_grid(features), alignment
