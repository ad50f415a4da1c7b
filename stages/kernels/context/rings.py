"""Kernels on a query's known region: the next ring of cells to predict, and local averages.

Cells are flat indices into a grid of row length `stride`, with a margin of 4 cells.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel

Points: TypeAlias = NDArray[np.complex128]
"""Row + i × column."""

MARGIN = 4
BLUR_TAPS = np.exp(-0.5 * (np.arange(-MARGIN, MARGIN + 1) / 2) ** 2)
"""One axis of the 9×9 Gaussian, of standard deviation 2, that smooths evidence."""
_ON_EDGE = 1e-9


@kernel
def spread(
    sums: NDArray[np.float64], stride: int, cells: NDArray[np.int64], values: NDArray[np.float64]
) -> None:
    """Add `values` (len(cells), channel), blurred by `BLUR_TAPS`, to `sums` (cell, channel)."""
    for k, cell in enumerate(cells):
        for row in range(len(BLUR_TAPS)):
            for column in range(len(BLUR_TAPS)):
                target = max(cell + (row - MARGIN) * stride + column - MARGIN, 0)
                tap = BLUR_TAPS[row] * BLUR_TAPS[column]
                for channel in range(values.shape[1]):
                    sums[target, channel] += tap * values[k, channel]


@kernel
def distances(
    marked: NDArray[np.bool_], stride: int, cells: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return how far each of `cells` is from the nearest marked one, or more than 4 if none is."""
    squares = np.full(len(cells), 2 * MARGIN**2)
    for dy in range(-MARGIN, MARGIN + 1):
        for dx in range(-MARGIN, MARGIN + 1):
            for k, cell in enumerate(cells):
                if marked[cell + dy * stride + dx]:
                    squares[k] = min(squares[k], dx * dx + dy * dy)
    return np.sqrt(squares)


@kernel
def _hull(points: Points) -> Points:
    """Return the corners of the convex hull of sorted points, turning left (Andrew's algorithm)."""
    corners, count = np.empty(2 * len(points), dtype=np.complex128), 0
    for direction in (1, -1):
        base = count
        for point in points[::direction]:
            while count >= base + 2:
                edge, ahead = corners[count - 1] - corners[count - 2], point - corners[count - 2]
                if (edge.conjugate() * ahead).imag > _ON_EDGE:
                    break
                count -= 1
            corners[count] = point
            count += 1
        count -= 1
    return corners[:count]


def _points(cells: NDArray[np.int64], stride: int) -> Points:
    return np.asarray(cells // stride + 1j * (cells % stride))


def _edges(corners: Points) -> Points:
    """Return the edge that ends at each corner."""
    return corners - corners[np.arange(len(corners)) - 1]


def next_ring(
    known: NDArray[np.bool_], unseen: NDArray[np.bool_], promising: NDArray[np.bool_], stride: int
) -> NDArray[np.int64]:
    """Return, in order, the unseen cells to predict next.

    They touch a known cell, and lie in the hull of the known cells and of the `promising` cells'
    hull pushed out by 1.1 cells. The promising cells must span an area.
    """
    cells = np.flatnonzero(known)
    corners = _hull(_points(np.flatnonzero(promising), stride))
    before = -1j * np.sign(_edges(corners))  # the outward normals on either side of each corner
    after = np.concatenate([before[1:], before[:1]])
    pushed = corners + 1.1 * (before + after) / (1 + (before * after.conj()).real)
    corners = _hull(np.sort(np.concatenate([pushed, _points(cells, stride)]), stable=True))
    touching = np.zeros_like(known)
    touching[cells[:, None] + (1, -1, stride, -stride)] = True
    ring = np.flatnonzero(touching & unseen)
    turns = (_edges(corners).conj() * (_points(ring, stride)[:, None] - corners)).imag
    return np.asarray(ring[turns.min(axis=1) >= -_ON_EDGE])
