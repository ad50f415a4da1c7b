"""Cuts a picture into overlapping tiles. Level 0 is the whole, and each level doubles the count
along both sides.
"""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from findling.storage_schemas.schemas.spec import Array

Size = tuple[int, int]
"""Width and height, in pixels of the upright, full-size image."""
Window = tuple[int, int, int, int]
"""x0, y0, x1, y1, likewise."""

PATCHES = 480
"""Sizes of objects are measured in the patches of a view that has this many."""
OVERLAP = 0.2
STRIP = 4.5
"""A picture that is this many times as long as it is wide is seen in panes, even at level 0."""
PANE_ASPECT, PANE_OVERLAP = 2, 0.5
MAX_PANES = 16
"""End to end. A longer strip gets longer panes."""
SEAM = 0.4
"""A candidate that comes within this many patches of a tile's inner edge is cut by it."""


def zoom(level: int) -> float:
    """Return how many times a tile fits along the side of its picture."""
    return float(2**level - (2**level - 1) * OVERLAP)


def windows(size: Size, level: int) -> list[Window]:
    """Return the tiles of a level, row by row."""
    across, down = (_intervals(length, other, level) for length, other in (size, size[::-1]))
    return [(x0, y0, x1, y1) for y0, y1 in down for x0, x1 in across]


def by_tile(boxes: Array, weights: Array, size: Size, level: int) -> Array:
    """Sum the weights of (n, 4) boxes for `windows`. Each counts in the tile that it is best in."""
    edges = [
        [0, *((a[1] + b[0]) / 2 for a, b in pairwise(_intervals(length, other, level))), length]
        for length, other in (size, size[::-1])
    ]
    return np.histogramdd((boxes[:, :2] + boxes[:, 2:]) / 2, edges, weights=weights)[0].T.ravel()


def _intervals(length: int, other: int, level: int) -> list[tuple[int, int]]:
    side, count = length / zoom(level), 2**level
    if length > STRIP * other:
        side = max(PANE_ASPECT * other, length / MAX_PANES) / zoom(level)
        count = 1 + math.ceil((length / side - 1) / (1 - (OVERLAP if level else PANE_OVERLAP)))
    return [(round(at), round(at + side)) for at in np.linspace(0, length - side, count)]


def window_side(window: Window) -> float:
    """Return the side of a square of the same area, in pixels."""
    return math.sqrt((window[2] - window[0]) * (window[3] - window[1]))


@lru_cache(maxsize=256)
def tile_side(size: Size, level: int) -> float:
    return window_side(windows(size, level)[0])


def sides_in_patches(boxes: Array, view_side: float) -> Array:
    """Return the (n,) geometric mean of each box's sides, in patches of a view of that side."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return np.asarray(np.sqrt(areas * PATCHES) / view_side)


def is_cut(boxes: Array, window: Window, size: Size) -> Array:
    """Return which (n, 4) boxes reach an edge of the window that is not the picture's own."""
    is_inner = np.array(window) != (0, 0, *size)
    is_near = np.abs(boxes - window) < SEAM * window_side(window) / math.sqrt(PATCHES)
    return np.asarray((is_near & is_inner).any(axis=1))
