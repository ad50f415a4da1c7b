"""Union-find kernels for the persistence of saliency peaks, and for the boxes around them.

Maps are flat in column-major order (cell = column × rows + row), which also breaks ties.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel

Cells = NDArray[np.int64]


@kernel
def _root(parents: Cells, cell: int) -> int:
    while parents[cell] != cell:
        parents[cell] = parents[parents[cell]]
        cell = parents[cell]
    return cell


@kernel
def persistence(order: Cells, rows: int, columns: int) -> Cells:
    """Add cells in `order`, 8-connected, and return how many steps each one's component lived.

    At a merge the oldest survives. Cells that start no component get 0, and unvisited ones -1.
    """
    lifetimes = np.full(rows * columns, -1)
    parents, births = np.full(rows * columns, -1), np.zeros(rows * columns, np.int64)
    for step in range(len(order)):
        cell = order[step]
        parents[cell], births[cell] = cell, step
        column, row = divmod(cell, rows)
        for x in range(max(column - 1, 0), min(column + 2, columns)):
            for y in range(max(row - 1, 0), min(row + 2, rows)):
                if parents[x * rows + y] < 0:
                    continue
                older, younger = _root(parents, x * rows + y), _root(parents, cell)
                if older != younger:
                    if births[older] > births[younger]:
                        older, younger = younger, older
                    parents[younger], lifetimes[younger] = older, step - births[younger]
    for cell in order:
        if parents[cell] == cell:
            lifetimes[cell] = len(order) - 1 - births[cell]
    return lifetimes


@kernel
def level_boxes(order: Cells, seeds: int, rows: int, columns: int, sizes: Cells) -> Cells:
    """Grow 4-connected components over `order`, which leaves out the border, and box them.

    A level has as many cells as one of `sizes`, and boxes the components that hold one of the first
    `seeds` cells. Returns rows of (level, root, first cell, x0, y0, x1, y1), in inclusive cells.
    A root is its component's earliest cell in `order`, and its first cell is the lowest-numbered.
    """
    parents, places = np.full(rows * columns, -1), np.zeros(rows * columns, np.int64)
    lowest, extents = np.arange(rows * columns), np.empty((rows * columns, 4), np.int64)
    found = []
    for place in range(len(order)):
        cell = order[place]
        parents[cell], places[cell] = cell, place
        extents[cell, 0] = extents[cell, 2] = cell // rows
        extents[cell, 1] = extents[cell, 3] = cell % rows
        for neighbour in (cell - rows, cell - 1, cell + 1, cell + rows):
            if parents[neighbour] < 0:
                continue
            kept, lost = _root(parents, neighbour), _root(parents, cell)
            if places[kept] > places[lost]:
                kept, lost = lost, kept
            parents[lost], lowest[kept] = kept, min(lowest[kept], lowest[lost])
            for low in range(2):
                extents[kept, low] = min(extents[kept, low], extents[lost, low])
                extents[kept, low + 2] = max(extents[kept, low + 2], extents[lost, low + 2])
        if place + 1 in sizes:
            for root in order[: min(seeds, place + 1)]:
                if parents[root] == root:
                    x0, y0, x1, y1 = extents[root]
                    found.append((place, root, lowest[root], x0, y0, x1, y1))
    return np.array(found)


@kernel
def first_roots(levels: Cells, roots: Cells, footprints: Cells, rows: int) -> Cells:
    """Return, for each box, the first root of its level that lies in its inclusive footprint."""
    groups = roots.copy()
    start = 0
    for box in range(len(roots)):
        if levels[box] != levels[start]:
            start = box
        x0, y0, x1, y1 = footprints[box]
        for root in roots[start:box]:
            if x0 <= root // rows <= x1 and y0 <= root % rows <= y1:
                groups[box] = root
                break
    return groups
