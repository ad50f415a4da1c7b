"""Boxes are rows of x0, y0, x1, y1."""

import numpy as np

from findling.storage_schemas.spec import Array


def overlaps(boxes: Array, others: Array) -> Array:
    """Return the IoU of each box with each other."""
    a, b = boxes.T[:, :, None], others.T[:, None]
    across, down = (
        np.maximum(np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return np.asarray(across * down / np.maximum(areas - across * down, 1e-9))
