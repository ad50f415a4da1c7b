"""Kernels for regions: union-find to propose them around saliency peaks, and RoI max pooling.

Saliency maps are flat in column-major order (cell = column × rows + row), which also breaks ties.
"""

import numpy as np

from findling.stages.kernels.jit import Floats, Integers, kernel

STRIDE = 16
"""Pixels to a cell of the feature map."""
SIDE = 7


@kernel
def _root(parents: Integers, cell: int) -> int:
    while parents[cell] != cell:
        parents[cell] = parents[parents[cell]]
        cell = parents[cell]
    return cell


@kernel
def persistence(order: Integers, rows: int, columns: int) -> Integers:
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
def level_boxes(order: Integers, seeds: int, rows: int, columns: int, sizes: Integers) -> Integers:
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
def first_roots(levels: Integers, roots: Integers, footprints: Integers, rows: int) -> Integers:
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


@kernel
def _interval(low: int, high: int, part: int, limit: int) -> tuple[int, int]:
    """Return the cells of one of the `SIDE` parts between two edges, which are in pixels."""
    start = (low + STRIDE // 2) // STRIDE
    length = (high + STRIDE // 2) // STRIDE + 1 - start
    first, stop = start + part * length // SIDE, start + ((part + 1) * length + SIDE - 1) // SIDE
    return min(first, limit), min(stop, limit)


@kernel
def pool_bin(cells: Floats, boxes: Integers, index: int) -> tuple[Floats, Integers]:
    """Return the maxima (window, channel) of bin `index`'s distinct windows, and each box's window.

    `cells` is (row, column, channel), never negative. A box may pass the grid's far edges, and an
    empty window gives 0.
    """
    rows, columns, channels = cells.shape
    windows, slots = np.empty((len(boxes), 4), np.int64), np.empty(len(boxes), np.int64)
    # Windows that begin at one cell form a chain.
    latest, earlier = np.full((rows + 1, columns + 1), -1), np.empty(len(boxes), np.int64)
    count = 0
    for region in range(len(boxes)):
        x0, x1 = _interval(boxes[region, 0], boxes[region, 2], index % SIDE, columns)
        y0, y1 = _interval(boxes[region, 1], boxes[region, 3], index // SIDE, rows)
        slot = latest[y0, x0]
        while slot >= 0 and (windows[slot, 2] != x1 or windows[slot, 3] != y1):
            slot = earlier[slot]
        if slot < 0:
            slot, count = count, count + 1
            windows[slot, 0], windows[slot, 1], windows[slot, 2], windows[slot, 3] = x0, y0, x1, y1
            earlier[slot], latest[y0, x0] = latest[y0, x0], slot
        slots[region] = slot
    maxima = np.zeros((count, channels), np.float32)
    for slot in range(count):
        for y in range(windows[slot, 1], windows[slot, 3]):
            for x in range(windows[slot, 0], windows[slot, 2]):
                for channel in range(channels):
                    kept, value = maxima[slot, channel], cells[y, x, channel]
                    maxima[slot, channel] = value if value > kept else kept
    return maxima, slots


@kernel
def add_expanded(total: Floats, products: Floats, rows: Integers, columns: Integers) -> None:
    """total += products[rows][:, columns]."""
    wide = np.empty((len(products), len(columns)), np.float32)
    for row in range(len(products)):
        for column in range(len(columns)):
            wide[row, column] = products[row, np.uint64(columns[column])]
    for row in range(len(rows)):
        source = rows[row]
        for column in range(len(columns)):
            total[row, column] += wide[source, column]
