"""Areas and intersection over union (IoU) of (n, 4) arrays of boxes."""

import numpy as np

from findling.storage_schemas.schemas.spec import Array, Doubles

Boxes = Doubles
"""(n, 4): x0, y0, x1, y1 in 0-based pixel edges."""


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def pairwise_intersection(boxes: Array, others: Array) -> Array:
    """Return the (n, m) areas of intersection of n boxes with m others."""
    a, b = boxes.T[:, :, None], others.T[:, None]
    across, down = (
        np.maximum(np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    return np.asarray(across * down)


def pairwise_iou(boxes: Array, others: Array) -> Array:
    """Return the (n, m) IoU of n boxes with m others. It is 0 for empty boxes."""
    shared = pairwise_intersection(boxes, others)
    return np.asarray(shared / np.maximum(areas(boxes)[:, None] + areas(others) - shared, 1e-9))
