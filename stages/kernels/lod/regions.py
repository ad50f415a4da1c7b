"""Grouping boxes, and laying masks on a grid."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import Floats, Integers, kernel


@kernel
def group_boxes(boxes: Floats, order: Integers, overlap: float, most: int) -> Integers:
    """Return each box's group, or -1.

    Each box of `order` that is still free starts a group, up to `most`, and takes into it every
    free box whose IoU with its own is above `overlap`.
    """
    groups = np.full(len(boxes), -1, np.int64)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    count = 0
    for first in order:
        if groups[first] >= 0 or count == most:
            continue
        groups[first] = count
        for other in range(len(boxes)):
            width = min(boxes[first, 2], boxes[other, 2]) - max(boxes[first, 0], boxes[other, 0])
            height = min(boxes[first, 3], boxes[other, 3]) - max(boxes[first, 1], boxes[other, 1])
            shared = max(width, 0.0) * max(height, 0.0)
            if groups[other] < 0 and shared > overlap * (areas[first] + areas[other] - shared):
                groups[other] = count
        count += 1
    return groups


@kernel
def containment(boxes: Floats, scores: Floats) -> Floats:
    """Return (2, box): how far each box lies within a larger box of a higher score, and how far it
    lies around a smaller one. Both are shares of the smaller box's area.
    """
    shares = np.zeros((2, len(boxes)), np.float32)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) + np.float32(1e-6)
    for own in range(len(boxes)):
        for other in range(len(boxes)):
            width = min(boxes[own, 2], boxes[other, 2]) - max(boxes[own, 0], boxes[other, 0])
            height = min(boxes[own, 3], boxes[other, 3]) - max(boxes[own, 1], boxes[other, 1])
            if width > 0 and height > 0 and scores[other] > scores[own]:
                row = 0 if areas[other] > areas[own] else 1
                share = width * height / min(areas[own], areas[other])
                shares[row, own] = max(shares[row, own], share)
    return shares


@kernel
def cover_patches(mask: NDArray[np.bool_], box: Floats, rows: int, columns: int) -> Floats:
    """Return how much of each patch a mask covers, when stretched over a box within 0..1.

    Each of the mask's pixels counts wholly for the patch that holds its centre.
    """
    cover = np.zeros((rows, columns), np.float32)
    down = (box[3] - box[1]) * rows / mask.shape[0]
    across = (box[2] - box[0]) * columns / mask.shape[1]
    counts = np.zeros((rows, mask.shape[1]), np.int32)
    for y in range(mask.shape[0]):
        row = min(int(box[1] * rows + (y + 0.5) * down), rows - 1)
        for x in range(mask.shape[1]):
            counts[row, x] += mask[y, x]
    for x in range(mask.shape[1]):
        column = min(int(box[0] * columns + (x + 0.5) * across), columns - 1)
        for row in range(rows):
            cover[row, column] += counts[row, x] * down * across
    return cover
