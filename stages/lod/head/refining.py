"""Refines a soft, coarse mask into a binary one that follows the picture's colour edges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from findling.stages.kernels.lod.edges import REACH, weigh_colours
from findling.stages.lod.head.decoding import resized
from findling.stages.lod.head.layers import Floats
from findling.storage_schemas.schemas.encodings import Mask

CLEAR_DIFFERENCE = np.array([15, 7.5, 7.5], np.float32)
"""In brightness, and in each of the two colour bands."""
PATCHES_REACHED = 1.4
DEPTH = 5
WIDENING = 0.4
"""A mask loses thin parts, which the head's own box often holds."""
TOUCHING = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
SPECK = 0.15
"""A piece of a mask is dropped if it is less than this share of the largest."""


@dataclass(frozen=True)
class InstanceMask:
    box: Floats
    """In shares of the picture's sides."""
    mask: Mask
    """Over the box."""


class MaskRefiner:
    """A picture's colours, at the resolution that its masks will have."""

    def __init__(self, picture: Image.Image, patches: int) -> None:
        self.size = picture.size
        bands = np.stack([np.asarray(band) for band in picture.convert("YCbCr").split()])
        self._colours = bands / CLEAR_DIFFERENCE[:, None, None]
        side = (picture.width * picture.height / patches) ** 0.5
        self._step = max(round(side * PATCHES_REACHED / REACH), 1)

    def refine(self, soft_mask: Floats, predicted_box: Floats | None = None) -> InstanceMask | None:
        """`soft_mask` covers the whole picture. Return None if no part of it is over a half.

        The box is the mask's, widened part of the way where the head's `predicted_box` is wider.
        """
        from scipy import ndimage

        ys, xs = np.nonzero(soft_mask > 0.4)
        if not len(ys):
            return None
        (rows, columns), (width, height) = soft_mask.shape, self.size
        x0, x1 = _around(int(xs.min()), int(xs.max()), columns, width)
        y0, y1 = _around(int(ys[0]), int(ys[-1]), rows, height)
        window = (
            x0 * columns / width,
            y0 * rows / height,
            x1 * columns / width,
            y1 * rows / height,
        )
        # Deep inside, a change of colour is an eye or a window, and no edge.
        soft_mask = np.maximum(soft_mask, ndimage.minimum_filter(soft_mask > 0.5, DEPTH))
        soft = resized(soft_mask, (x1 - x0, y1 - y0), window).copy()
        colours = self._colours[:, y0:y1, x0:x1].copy()
        weighed = weigh_colours(colours, soft, self._step)
        mask = ndimage.uniform_filter(weighed, self._step // 4 * 2 + 1) > 0.5
        labels, count = ndimage.label(mask, TOUCHING)
        if not count:
            return None
        if count > 1:
            sizes = np.bincount(labels[mask])
            mask = (sizes >= SPECK * sizes.max())[labels]
        tight = tightened(mask, (x0, y0), self.size)
        return tight if predicted_box is None else self._widened(tight, predicted_box)

    def _widened(self, tight: InstanceMask, predicted_box: Floats) -> InstanceMask:
        outwards = np.array(self.size * 2) * [-1, -1, 1, 1]
        growth = np.rint(WIDENING * (predicted_box - tight.box) * outwards).clip(0).astype(int)
        (left, top, right, bottom), (rows, columns) = growth, tight.mask.shape
        mask = np.zeros((top + rows + bottom, left + columns + right), bool)
        mask[top : top + rows, left : left + columns] = tight.mask
        return InstanceMask((tight.box + growth / outwards).astype(np.float32), mask)


def _around(first: int, last: int, patches: int, pixels: int) -> tuple[int, int]:
    """Return the pixels of a run of patches, and of two more at each end."""
    return max((first - 2) * pixels // patches, 0), min(-(-(last + 3) * pixels // patches), pixels)


def tightened(mask: Mask, corner: Sequence[int], size: Sequence[int]) -> InstanceMask:
    """`mask` is not empty, and has its top left `corner` in a picture of this width and height."""
    ys, xs = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    left, top, right, bottom = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
    box = (np.array([[left, top], [right, bottom]]) + corner).ravel() / [*size, *size]
    return InstanceMask(box.astype(np.float32), mask[top:bottom, left:right])
