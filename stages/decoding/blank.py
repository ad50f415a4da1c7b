"""Pictures that hold nothing. A network sees faint objects even in those."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

BLANK_RANGE = 2
"""An image whose every band stays within this many grey levels holds nothing."""
BLOCK_SIDES = (96, 32, 10, 3)


def is_blank(image: Image.Image) -> bool:
    return all(np.ptp(extremes) <= BLANK_RANGE for extremes in image.getextrema())


def is_featureless(image: Image.Image) -> bool:
    """Whether it is an even slope with noise: at no scale does it bend more than noise would."""
    noise = float(_bends(image.crop((0, 0, image.width, min(image.height, 8)))).std())
    for side in BLOCK_SIDES:
        whole = (0, 0, image.width // side * side, image.height // side * side)
        if min(whole[2:]) == 0:
            continue
        bends = np.abs(_bends(image.reduce(side, whole)))
        peak = 1 + np.sqrt(2 * np.log1p(bends.size))  # beyond what so many normal draws reach
        if bends.max(initial=0) > BLANK_RANGE + peak * noise / side:
            return False
    return True


def _bends(image: Image.Image) -> NDArray[np.int16]:
    pixels = np.asarray(image).astype(np.int16)
    return np.concatenate([np.diff(pixels, 2, axis).ravel() for axis in (0, 1)])
