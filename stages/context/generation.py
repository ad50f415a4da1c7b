"""Generative mode (Doersch et al., figure 5): run the thing model without a query image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from findling.stages.context.alignment import Alignment, HitView, WarpParams
from findling.stages.context.stuff import StuffModel
from findling.stages.kernels.context.hog import CHANNELS
from findling.stages.kernels.context.windows import PATCH


def generate(
    predictors: Sequence[HitView], stuff: StuffModel, rings: int
) -> tuple[NDArray[np.float32], Alignment]:
    """Grow the predictors' mean patch by `rings` rings, into a square of 8 + 2 × `rings` cells.

    Each cell is the mean of the cells that it maps to, with equal weight for every predictor. After
    each ring, all cells are regenerated and realigned. Returns the (row, column, 31) HOG features,
    which are 0 where no ring reached, and the warps.
    """
    side = PATCH + 2 * rings
    blank = np.zeros((side, side, CHANNELS), dtype=np.float32)
    alignment = Alignment(blank, (rings, rings), predictors, [None] * len(predictors))
    features = alignment.flatten(blank)
    patches = [view.level.patch(view.x, view.y).features for view in predictors]
    features[alignment.patch] = np.mean(patches, axis=0).reshape(-1, CHANNELS)
    for _ in range(rings):
        ring = alignment.next_ring(alignment.known)
        alignment.set_features(stuff.whiten(features[alignment.cells]))
        alignment.align(np.ones(len(alignment.cells)), len(ring), WarpParams(sweep_depth=0))
        alignment.extrapolate(ring)
        alignment.add(ring)
        equal = np.full((len(alignment.cells), len(predictors)), 1 / len(predictors))
        features[alignment.cells] = alignment.predict(alignment.cells, equal).mean
    return alignment.as_grid(features), alignment
