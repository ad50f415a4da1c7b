"""Kernels on a query's known region: the next ring of cells to predict, and local averages.

Cells are flat indices into a grid of row length `stride`, with a margin of 4 cells.
"""

import math

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel

MARGIN = 4
BLUR_TAPS = np.exp(-0.5 * (np.arange(-MARGIN, MARGIN + 1) / 2) ** 2)
"""One axis of the 9×9 Gaussian, of standard deviation 2, that smooths evidence."""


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
def frontier_weights(
    unseen: NDArray[np.bool_], stride: int, cells: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return max(1, 4 - distance to the nearest unseen cell) for each of `cells`."""
    weights = np.empty(len(cells))
    for k, cell in enumerate(cells):
        nearest = 9
        for dy in range(-2, 3):
            for dx in range(-2, 3):
                if unseen[cell + dy * stride + dx]:
                    nearest = min(nearest, dx * dx + dy * dy)
        weights[k] = 4 - math.sqrt(nearest)
    return weights


@kernel
def near(
    known: NDArray[np.bool_], stride: int, cells: NDArray[np.int64], distance: int
) -> NDArray[np.int64]:
    """Return, in order, the known cells within `distance` (at most 4) of any of `cells`."""
    reached = np.zeros_like(known)
    for dy in range(-distance, distance + 1):
        for dx in range(-distance, distance + 1):
            if dx * dx + dy * dy <= distance * distance:
                for cell in cells:
                    reached[cell + dy * stride + dx] = True
    return np.flatnonzero(reached & known)


@kernel
def cap_weights(raw: NDArray[np.float64], cap: float) -> NDArray[np.float64]:
    """Scale each row of positive weights so that min(cap, weight) sums to 1.

    Rows need at least 1 / cap entries.
    """
    weights = np.empty_like(raw)
    for row in range(len(raw)):
        descending = np.sort(raw[row])[::-1]
        scale = 0.0
        for capped in range(len(descending)):
            scale = (1 - capped * cap) / descending[capped:].sum()
            if scale * descending[capped] <= cap * (1 + 1e-12):
                break
        weights[row] = np.minimum(cap, scale * raw[row])
    return weights


@kernel
def _turn(a: NDArray[np.float64], i: int, j: int, x: float, y: float) -> float:
    return float((a[j, 0] - a[i, 0]) * (y - a[i, 1]) - (a[j, 1] - a[i, 1]) * (x - a[i, 0]))


@kernel
def _hull(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the corners of the convex hull of (point, 2), turning left (Andrew's algorithm)."""
    by_y = points[np.argsort(points[:, 1], kind="mergesort")]
    ordered = by_y[np.argsort(by_y[:, 0], kind="mergesort")]
    corners = np.empty((2 * len(points), 2))
    count = 0
    for backwards in range(2):
        base = count
        for k in range(len(ordered)):
            at = len(ordered) - 1 - k if backwards else k
            x, y = ordered[at, 0], ordered[at, 1]
            while count >= base + 2 and _turn(corners, count - 2, count - 1, x, y) <= 1e-9:
                count -= 1
            corners[count, 0], corners[count, 1] = x, y
            count += 1
        count -= 1
    return corners[:count]


@kernel
def _row_ends(inside: NDArray[np.bool_], stride: int) -> NDArray[np.float64]:
    """Return (x, y) of each row's first and last cell, the only possible corners of a hull."""
    ends = np.empty((2 * len(inside) // stride, 2))
    count = 0
    for y in range(len(inside) // stride):
        left, right = stride, -1
        for x in range(stride):
            if inside[y * stride + x]:
                left, right = min(left, x), x
        if right >= 0:
            ends[count, 0], ends[count + 1, 0] = left, right
            ends[count, 1] = ends[count + 1, 1] = y
            count += 2
    return ends[:count]


@kernel
def _push_out(corners: NDArray[np.float64], distance: float) -> NDArray[np.float64]:
    pushed = np.empty_like(corners)
    for k in range(len(corners)):
        after = (k + 1) % len(corners)
        ax, ay = corners[k, 0] - corners[k - 1, 0], corners[k, 1] - corners[k - 1, 1]
        bx, by = corners[after, 0] - corners[k, 0], corners[after, 1] - corners[k, 1]
        a, b = math.hypot(ax, ay), math.hypot(bx, by)
        scale = distance / (1 + (ax * bx + ay * by) / (a * b))
        pushed[k, 0] = corners[k, 0] + scale * (ay / a + by / b)
        pushed[k, 1] = corners[k, 1] - scale * (ax / a + bx / b)
    return pushed


@kernel
def next_ring(
    known: NDArray[np.bool_], unseen: NDArray[np.bool_], promising: NDArray[np.bool_], stride: int
) -> NDArray[np.int64]:
    """Return, in order, the unseen cells to predict next.

    They touch a known cell, and lie in the hull of the known cells and of the `promising` cells'
    hull pushed out by 1.1 cells. The promising cells must span an area.
    """
    reach = _push_out(_hull(_row_ends(promising, stride)), 1.1)
    corners = _hull(np.concatenate((reach, _row_ends(known, stride))))
    ring = np.empty(len(known), dtype=np.int64)
    count = 0
    for cell in range(stride, len(known) - stride):
        if unseen[cell] and (
            known[cell + 1] or known[cell - 1] or known[cell + stride] or known[cell - stride]
        ):
            within = True
            for k in range(len(corners)):
                within &= _turn(corners, k - 1, k, cell % stride, cell // stride) >= -1e-9
            if within:
                ring[count] = cell
                count += 1
    return ring[:count]


@kernel
def extrapolate(
    fields: NDArray[np.float64], known: NDArray[np.bool_], stride: int, ring: NDArray[np.int64]
) -> None:
    """Extend every warp of `fields` (predictor, cell, 8) to `ring` by translation (equation 3).

    Each cell follows its first known neighbour: right, left, below, above.
    """
    for cell in ring:
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            source = cell + dy * stride + dx
            if known[source]:
                for predictor in range(len(fields)):
                    for slot in range(fields.shape[2]):
                        fields[predictor, cell, slot] = fields[predictor, source, slot]
                    fields[predictor, cell, 0] -= dx
                    fields[predictor, cell, 1] -= dy
                break
