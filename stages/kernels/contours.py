"""Traces the contours of binary masks, and simplifies them to polygons.

Points are (x, y), and pixel (row, column) covers the unit square whose corner is (column, row).
A contour is closed: its last point repeats its first.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel


@kernel
def outer_contours(mask: NDArray[np.bool_]) -> list[NDArray[np.float64]]:
    """Return a clockwise (point, 2) contour for each 8-connected part, with its holes filled.

    The points are those of marching squares: the middle of each pixel edge on the boundary.
    The mask's outermost rows and columns must be false.
    """
    traced = np.zeros(mask.shape, np.bool_)  # whether a contour runs along a pixel's left edge
    contours = []
    for row in range(mask.shape[0]):
        inside = False
        for column in range(mask.shape[1]):
            if not inside and mask[row, column] and not traced[row, column]:
                contours.append(_trace(mask, traced, row, column))
            inside ^= traced[row, column]
    return contours


@kernel
def _trace(
    mask: NDArray[np.bool_], traced: NDArray[np.bool_], row: int, column: int
) -> NDArray[np.float64]:
    """Follow pixel edges from a part's top left pixel, keeping the part on the right."""
    x, y, dx, dy = column, row, 1, 0
    points = [(x + 0.5, y + 0.0)]
    while len(points) == 1 or points[-1] != points[0]:
        if dy:
            traced[min(y, y + dy), x] = True
        x, y = x + dx, y + dy
        if mask[y + (dy - dx - 1) // 2, x + (dx + dy - 1) // 2]:  # the pixel ahead on the left
            dx, dy = dy, -dx
        elif not mask[y + (dy + dx - 1) // 2, x + (dx - dy - 1) // 2]:  # ahead on the right
            dx, dy = -dy, dx
        points.append((x + dx / 2, y + dy / 2))
    return np.array(points)


@kernel
def douglas_peucker(points: NDArray[np.float64], tolerance: float) -> NDArray[np.bool_]:
    """Return which points to keep, so that every other is within `tolerance` of the polyline."""
    keep = np.zeros(len(points), np.bool_)
    spans = [(0, len(points) - 1)]
    while spans:
        first, last = spans.pop()
        keep[first] = keep[last] = True
        dx, dy = points[last, 0] - points[first, 0], points[last, 1] - points[first, 1]
        farthest, largest = first, tolerance**2
        for index in range(first + 1, last):
            x, y = points[index, 0] - points[first, 0], points[index, 1] - points[first, 1]
            along = min(max((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-12), 0.0), 1.0)
            squared_distance = (x - along * dx) ** 2 + (y - along * dy) ** 2
            if squared_distance > largest:
                farthest, largest = index, squared_distance
        if farthest != first:
            spans.append((first, farthest))
            spans.append((farthest, last))
    return keep
