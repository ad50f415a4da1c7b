"""Measuring and thinning an image's candidate objects."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel


@kernel
def measure_regions(
    masks: NDArray[np.bool_], values: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]:
    """For (region, row, column) masks, return the mean of `values` inside, its mean in the ring
    of cells that touch the region (8-connected), and the box in cells. An empty mean is 0.
    """
    regions, rows, columns = masks.shape
    inside, ring = np.zeros(regions, np.float32), np.zeros(regions, np.float32)
    boxes = np.zeros((regions, 4), np.int32)
    near = np.zeros((rows + 2, columns + 2), np.bool_)
    for region in range(regions):
        mask = masks[region]
        near[:] = False
        x0, y0, x1, y1, size, total = columns, rows, 0, 0, 0, 0.0
        for y in range(rows):
            for x in range(columns):
                if mask[y, x]:
                    x0, y0, x1, y1 = min(x0, x), min(y0, y), max(x1, x + 1), y + 1
                    size, total = size + 1, total + values[y, x]
                    for dy in range(3):
                        near[y + dy, x] = near[y + dy, x + 1] = near[y + dy, x + 2] = True
        if not size:
            continue
        inside[region] = total / size
        boxes[region, 0], boxes[region, 1], boxes[region, 2], boxes[region, 3] = x0, y0, x1, y1
        size, total = 0, 0.0
        for y in range(max(y0 - 1, 0), min(y1 + 1, rows)):
            for x in range(max(x0 - 1, 0), min(x1 + 1, columns)):
                if near[y + 1, x + 1] and not mask[y, x]:
                    size, total = size + 1, total + values[y, x]
        ring[region] = total / max(size, 1)
    return inside, ring, boxes


@kernel
def suppress_overlaps(boxes: NDArray[np.float64], limit: float, most: int) -> NDArray[np.int64]:
    """Walk boxes in order, keeping up to `most` whose IoU with each kept one is at most `limit`."""
    kept = np.empty(most, np.int64)
    count = 0
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    for box in range(len(boxes)):
        is_clear = count < most
        for other in kept[:count]:
            width = min(boxes[box, 2], boxes[other, 2]) - max(boxes[box, 0], boxes[other, 0])
            height = min(boxes[box, 3], boxes[other, 3]) - max(boxes[box, 1], boxes[other, 1])
            shared = max(width, 0.0) * max(height, 0.0)
            is_clear = is_clear and shared <= limit * (areas[box] + areas[other] - shared)
        if is_clear:
            kept[count] = box
            count += 1
    return kept[:count]
