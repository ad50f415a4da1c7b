"""Boxes are rows of x0, y0, x1, y1."""

import numpy as np

from findling.storage_schemas.schemas.spec import Array


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def shared_areas(boxes: Array, others: Array) -> Array:
    """Return the area that each box has in common with each other."""
    a, b = boxes.T[:, :, None], others.T[:, None]
    across, down = (
        np.maximum(np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    return np.asarray(across * down)


def pairwise_iou(boxes: Array, others: Array) -> Array:
    """Return the IoU of each box with each other; 0 for empty boxes."""
    shared = shared_areas(boxes, others)
    return np.asarray(shared / np.maximum(areas(boxes)[:, None] + areas(others) - shared, 1e-9))
