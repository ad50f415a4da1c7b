"""Generative mode: the thing model with no query image, imagining the cluster's object."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from findling.stages.context.alignment import Alignment, View, WarpRules
from findling.stages.context.stuff import StuffModel
from findling.stages.kernels.context.hog import CHANNELS
from findling.stages.kernels.context.windows import PATCH


def imagine(
    predictors: Sequence[View], stuff: StuffModel, rings: int
) -> tuple[NDArray[np.float32], Alignment]:
    """Grow the predictors' mean patch by `rings` rings, into a square of 8 + 2 × `rings` cells.

    Each cell is the mean of the cells that it maps to, all predictors weighing the same. After
    each ring all cells are drawn afresh, and realigned. Returns them as (row, column, 31), 0 where
    not reached, and the warps.
    """
    side = PATCH + 2 * rings
    blank = np.zeros((side, side, CHANNELS), dtype=np.float32)
    alignment = Alignment(blank, (rings, rings), predictors, [None] * len(predictors))
    features = alignment.flatten(blank)
    patches = [view.level.patch(view.x, view.y).features for view in predictors]
    features[alignment.patch] = np.mean(patches, axis=0).reshape(-1, CHANNELS)
    for _ in range(rings):
        ring = alignment.next_ring(alignment.known)
        alignment.repaint(stuff.whiten(features[alignment.cells]))
        alignment.align(np.ones(len(alignment.cells)), len(ring), WarpRules(sweep_depth=0))
        alignment.extrapolate(ring)
        alignment.add(ring)
        equal = np.full((len(alignment.cells), len(predictors)), 1 / len(predictors))
        features[alignment.cells] = alignment.predict(alignment.cells, equal).mean
    return alignment.as_grid(features), alignment
