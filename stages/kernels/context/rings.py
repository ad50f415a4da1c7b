"""Kernels on a query's known region: the next ring of cells to predict, and local averages.

Cells are flat indices into a grid of row length `stride`, with a margin of 4 cells.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import Doubles, Integers, kernel, leaf

Points: TypeAlias = NDArray[np.complex128]
"""Row + i × column."""

MARGIN = 4
BLUR_TAPS = np.exp(-0.5 * (np.arange(-MARGIN, MARGIN + 1) / 2) ** 2)
"""One axis of the 9×9 Gaussian, of standard deviation 2, that smooths evidence."""
_ON_EDGE = 1e-9


@kernel
def spread(sums: Doubles, stride: int, cells: Integers, values: Doubles) -> None:
    """Add `values` (len(cells), channel), blurred by `BLUR_TAPS`, to `sums` (cell, channel)."""
    for k, cell in enumerate(cells):
        for row in range(len(BLUR_TAPS)):
            for column in range(len(BLUR_TAPS)):
                target = max(cell + (row - MARGIN) * stride + column - MARGIN, 0)
                tap = BLUR_TAPS[row] * BLUR_TAPS[column]
                for channel in range(values.shape[1]):
                    sums[target, channel] += tap * values[k, channel]


@kernel
def distances(marked: NDArray[np.bool_], stride: int, cells: Integers) -> Doubles:
    """Return how far each of `cells` is from the nearest marked one, or more than 4 if none is."""
    squares = np.full(len(cells), 2 * MARGIN**2)
    for dy in range(-MARGIN, MARGIN + 1):
        for dx in range(-MARGIN, MARGIN + 1):
            for k, cell in enumerate(cells):
                if marked[cell + dy * stride + dx]:
                    squares[k] = min(squares[k], dx * dx + dy * dy)
    return np.asarray(np.sqrt(squares), dtype=np.float64)


@leaf
def _turn(a: complex, b: complex, c: complex) -> float:
    return ((b - a).conjugate() * (c - a)).imag


@kernel
def _hull(points: Points) -> Points:
    """Return the corners of the convex hull of sorted points, turning left (Andrew's algorithm)."""
    corners, count = np.empty(2 * len(points), dtype=np.complex128), 0
    for direction in (1, -1):
        base = count
        for point in points[::direction]:
            while (
                count >= base + 2
                and _turn(corners[count - 2], corners[count - 1], point) <= _ON_EDGE
            ):
                count -= 1
            corners[count] = point
            count += 1
        count -= 1
    return corners[:count]


@kernel
def _hull_of(marked: NDArray[np.bool_], stride: int) -> Points:
    cells = np.flatnonzero(marked)
    return _hull(cells // stride + 1j * (cells % stride))


@kernel
def next_ring(
    known: NDArray[np.bool_], unseen: NDArray[np.bool_], promising: NDArray[np.bool_], stride: int
) -> Integers:
    """Return, in order, the unseen cells to predict next.

    They touch a known cell, and lie in the hull of the known cells and of the `promising` cells'
    hull pushed out by 1.1 cells. The promising cells must span an area.
    """
    corners = _hull_of(promising, stride)
    edges = corners - np.roll(corners, 1)
    before = -1j * edges / np.abs(edges)  # the outward normals on either side of each corner
    after = np.roll(before, -1)
    pushed = corners + 1.1 * (before + after) / (1 + (before * np.conj(after)).real)
    points = np.concatenate((pushed, _hull_of(known, stride)))
    corners = _hull(points[np.argsort(points.real + _ON_EDGE * points.imag)])
    ring = np.zeros_like(known)
    for cell in np.flatnonzero(unseen):
        if known[cell + 1] or known[cell - 1] or known[cell + stride] or known[cell - stride]:
            ring[cell], point = True, complex(cell // stride, cell % stride)
            for k in range(len(corners)):
                ring[cell] &= _turn(corners[k - 1], corners[k], point) >= -_ON_EDGE
    return np.flatnonzero(ring)


@leaf
def extrapolate(fields: Doubles, known: NDArray[np.bool_], stride: int, ring: Integers) -> None:
    """Extend every warp of `fields` (predictor, cell, 8) to `ring` by translation (equation 3)."""
    for cell in ring:
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            source = cell + dy * stride + dx
            if known[source]:
                for field in fields:
                    for slot, step in enumerate((dx, dy, 0, 0, 0, 0, 0, 0)):
                        field[cell, slot] = field[source, slot] - step
                break
