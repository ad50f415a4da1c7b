"""RoI max pooling, one of the 7 × 7 bins at a time, with each distinct window pooled once."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel

STRIDE = 16
"""Pixels to a cell of the feature map."""
SIDE = 7

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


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
