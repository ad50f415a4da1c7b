"""RoI max pooling, one of the 7 × 7 bins at a time, with each distinct window pooled once."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel

SIDE = 7
BINS = SIDE * SIDE

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@kernel
def _interval(start: int, length: int, part: int, limit: int) -> tuple[int, int]:
    low, high = start + part * length // SIDE, start + ((part + 1) * length + SIDE - 1) // SIDE
    return min(low, limit), min(high, limit)


@kernel
def pool_bin(cells: Floats, rois: Integers, index: int) -> tuple[Floats, Integers]:
    """Return the maxima (window, channel) of bin `index`'s distinct windows, and each RoI's window.

    `cells` is (row, column, channel), never negative. `rois` is (RoI, 4): first column, first row,
    width and height, in cells. An RoI may pass the grid's far edges. An empty window gives 0.
    """
    rows, columns, channels = cells.shape
    windows, slots = np.empty((len(rois), 4), np.int64), np.empty(len(rois), np.int64)
    # Windows that begin at one cell form a chain.
    latest, earlier = np.full((rows + 1, columns + 1), -1), np.empty(len(rois), np.int64)
    count = 0
    for region in range(len(rois)):
        x0, x1 = _interval(rois[region, 0], rois[region, 2], index % SIDE, columns)
        y0, y1 = _interval(rois[region, 1], rois[region, 3], index // SIDE, rows)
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


@kernel
def sum_by_slot(values: Floats, slots: Integers, count: int) -> Floats:
    """Return the sum of the rows of `values` that have each slot."""
    sums = np.zeros((count, values.shape[1]), np.float32)
    for row in range(len(slots)):
        slot = slots[row]
        for column in range(values.shape[1]):
            sums[slot, column] += values[row, column]
    return sums
