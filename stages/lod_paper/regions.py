"""Region proposals in groups, from a network's activations (Vo, Pérez and Ponce 2020).

Each persistent peak of a layer's saliency gets a local map: every cell's cosine with the peak. The
boxes bound that map's components at 50 thresholds, and are grouped by their highest cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.lod_paper.regions import first_roots, level_boxes, persistence
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Floats, Integers

PEAKS = 20
LEVELS = 50
FOREGROUND = 0.5
"""Cells with no more than this share of the mean saliency are background."""
NEIGHBOUR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (1, -1), (1, 0), (1, 1))
"""(column, row) steps to a peak's neighbours. The cell directly below is left out on purpose."""


@dataclass(frozen=True)
class Layer:
    cells: Floats
    """(row, column, channel), never negative."""
    saliency: Floats
    """(row, column)."""
    min_peak: float
    """A peak must exceed this share of the greatest saliency."""


def propose(layers: Sequence[Layer], width: int, height: int) -> tuple[Integers, Integers]:
    """Return distinct boxes in pixels, sorted by coordinates, and each one's group."""
    boxes, groups, taken = [], [], 0
    for layer in layers:
        found, roots = _layer_boxes(layer, width, height)
        boxes.append(found)
        groups.append(roots + taken)
        taken += layer.saliency.size
    distinct, first = np.unique(np.concatenate(boxes), axis=0, return_index=True)
    is_wide = (distinct[:, 2:] - distinct[:, :2]).min(axis=1) >= 2
    return distinct[is_wide], np.concatenate(groups)[first[is_wide]]


def _layer_boxes(layer: Layer, width: int, height: int) -> tuple[Integers, Integers]:
    from scipy import ndimage

    rows, columns = layer.saliency.shape
    inner = np.zeros((columns, rows))
    inner[1:-1, 1:-1] = layer.saliency.T[1:-1, 1:-1]
    saliency = inner.ravel()
    background = saliency <= FOREGROUND * saliency.mean()  # the border is part of it

    salient = np.count_nonzero(saliency > layer.min_peak * layer.saliency.max())
    lifetimes = persistence(_argsort_descending(saliency)[:salient], rows, columns)
    peaks = _spaced_peaks(_argsort_descending(lifetimes)[:salient], rows)

    cells = l2_normalise(layer.cells.transpose(1, 0, 2).reshape(rows * columns, -1))
    around = cells[peaks[:, None] + [x * rows + y for x, y in NEIGHBOUR_OFFSETS]].mean(axis=1)
    pixels, grid = np.array([width, height] * 2), np.array([columns, rows] * 2)
    boxes, roots = [], []
    for local in (cells[peaks] + around) @ cells.T:
        local[local <= local.mean()] = 0
        labels = ndimage.label(local.reshape(columns, rows))[0].ravel()
        local[~np.isin(labels, labels[local >= 1]) | background] = 0
        if not local.any():
            continue
        is_seed = (local >= min(1, local.max())).reshape(columns, rows)
        order = _argsort_descending(local)[: np.count_nonzero(local)]
        sizes = (2 * np.arange(1, LEVELS + 1) * len(order) + LEVELS) // (2 * LEVELS)
        sizes = sizes[sizes >= ndimage.label(is_seed)[1]]
        found = level_boxes(order, is_seed.sum(), rows, columns, sizes)
        found = found[np.lexsort((found[:, 2], found[:, 0]))]
        edges = _ceil_divide(2 * (found[:, 3:] + [0, 0, 1, 1]) * pixels - grid, 2 * grid)
        lows = (edges[:, :2] + 1) * grid[:2] // pixels[:2]
        footprints = np.hstack([lows, _ceil_divide(edges[:, 2:] * grid[2:], pixels[2:])]) - 1
        boxes.append(edges)
        roots.append(first_roots(found[:, 0].copy(), found[:, 1].copy(), footprints, rows))
    whole, whole_root = np.array([[0, 0, width, height]]), np.array([saliency.argmax()])
    return np.concatenate([*boxes, whole]), np.concatenate([*roots, whole_root])


def _spaced_peaks(candidates: Integers, rows: int) -> Integers:
    """Greedily take up to `PEAKS` cells, each at least 3 rows or columns from the others."""
    peaks, left = list[int](), np.stack(np.divmod(candidates, rows))
    while left.size and len(peaks) < PEAKS:
        peaks.append(left[0, 0] * rows + left[1, 0])
        left = left[:, np.abs(left - left[:, :1]).max(axis=0) >= 3]
    return np.array(peaks, np.int64)


def _argsort_descending(values: NDArray[np.floating] | Integers) -> Integers:
    return np.argsort(-values, kind="stable")


def _ceil_divide(top: Integers, bottom: Integers) -> Integers:
    return -(-top // bottom)
