"""Detects blank images, in which a network would still find faint objects."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

BLANK_RANGE = 2
"""An image is blank if each channel varies by no more than this many grey levels."""
BIN_SIDES = (96, 32, 10, 3)


def is_blank(image: Image.Image) -> bool:
    return all(np.ptp(extremes) <= BLANK_RANGE for extremes in image.getextrema())


def is_featureless(image: Image.Image) -> bool:
    """Return whether the second differences are within noise at every scale, as in a gradient."""
    noise = float(_second_differences(image.crop((0, 0, image.width, min(image.height, 8)))).std())
    for side in BIN_SIDES:
        whole = (0, 0, image.width // side * side, image.height // side * side)
        if min(whole[2:]) == 0:
            continue
        curvature = np.abs(_second_differences(image.reduce(side, whole)))
        peak = 1 + np.sqrt(2 * np.log1p(curvature.size))  # bounds that many normal draws
        if curvature.max(initial=0) > BLANK_RANGE + peak * noise / side:
            return False
    return True


def _second_differences(image: Image.Image) -> NDArray[np.int16]:
    pixels = np.asarray(image).astype(np.int16)
    return np.concatenate([np.diff(pixels, 2, axis).ravel() for axis in (0, 1)])
