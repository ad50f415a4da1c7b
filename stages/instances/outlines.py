"""Turns a soft, coarse mask into one that follows the picture's edges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from findling.stages.instances.candidates import resized
from findling.stages.instances.head import Floats
from findling.stages.kernels.edges import REACH, weigh_colours
from findling.storage_schemas.encodings import Mask

CLEAR_DIFFERENCE = np.array([15, 7.5, 7.5], np.float32)
"""In brightness, and in each of the two colour bands."""
CELLS_REACHED = 1.4
SPECK = 0.15
"""A piece of a mask is dropped if it is less than this share of the largest."""


@dataclass(frozen=True)
class Outline:
    box: Floats
    """Tight around the mask, in shares of the picture's sides."""
    mask: Mask
    """Over the box."""


class Guide:
    """A picture's colours, at the resolution that its masks will have."""

    def __init__(self, picture: Image.Image, cells: int) -> None:
        self.size = picture.size
        bands = np.stack([np.asarray(band) for band in picture.convert("YCbCr").split()])
        self._colours = bands / CLEAR_DIFFERENCE[:, None, None]
        side = (picture.width * picture.height / cells) ** 0.5
        self._step = max(round(side * CELLS_REACHED / REACH), 1)

    def outline(self, belief: Floats) -> Outline | None:
        """`belief` covers the whole picture. Return None if no part of it is more than even."""
        from scipy import ndimage

        ys, xs = np.nonzero(belief > 0.4)
        if not len(ys):
            return None
        scale = np.tile(np.divide(self.size, belief.shape[::-1]), 2)
        around = np.array([xs.min() - 2, ys.min() - 2, xs.max() + 3, ys.max() + 3]) * scale
        around = np.r_[np.floor(around[:2]), np.ceil(around[2:])].clip(0, self.size * 2)
        x0, y0, x1, y1 = around.astype(int).tolist()
        window = np.minimum(around / scale, belief.shape[::-1] * 2)
        soft = resized(belief, (x1 - x0, y1 - y0), window.tolist()).copy()
        colours = np.ascontiguousarray(self._colours[:, y0:y1, x0:x1])
        weighed = weigh_colours(colours, soft, self._step)
        mask = ndimage.uniform_filter(weighed, self._step // 4 * 2 + 1) > 0.5
        labels, count = ndimage.label(mask)
        if not count:
            return None
        if count > 1:
            sizes = np.bincount(labels[mask])
            mask = (sizes >= SPECK * sizes.max())[labels]
        return tightened(mask, (x0, y0), self.size)


def tightened(mask: Mask, corner: Sequence[int], size: Sequence[int]) -> Outline:
    """`mask` is not empty, and has its top left `corner` in a picture of this width and height."""
    top, bottom = np.flatnonzero(mask.any(axis=1))[[0, -1]] + [0, 1]
    left, right = np.flatnonzero(mask.any(axis=0))[[0, -1]] + [0, 1]
    box = (np.tile(corner, 2) + np.array([left, top, right, bottom])) / np.tile(size, 2)
    return Outline(box.astype(np.float32), mask[top:bottom, left:right])
