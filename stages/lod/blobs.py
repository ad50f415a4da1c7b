"""The connected pieces of an image's foreground.

They teach the instance head, and stand in for it with a backbone that has none.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.lod.head.decoding import resized
from findling.stages.lod.head.network import sigmoid

ZOOM = 4
LOW_CUT, CUT, HIGH_CUT = 0.45, 0.65, 0.75
"""Shares of the image's peak."""
SHARPNESS = 12


@dataclass(frozen=True)
class Blob:
    soft_mask: NDArray[np.float32]
    """A soft mask of the whole image, at `ZOOM` times the grid."""
    steadiness: float
    """Its area at a high cut over its area at a low one: near 1 for a whole, distinct object."""


def blobs(foreground: NDArray[np.float32]) -> Iterator[Blob]:
    from scipy import ndimage

    fine = resized(foreground, (foreground.shape[1] * ZOOM, foreground.shape[0] * ZOOM))
    fine = fine / max(fine.max(), 1e-9)
    wide = ndimage.label(fine > LOW_CUT)[0]
    labels, count = ndimage.label(fine > CUT)
    soft_mask = sigmoid(SHARPNESS * (fine - CUT))
    for label in range(1, count + 1):
        mask = labels == label
        around = wide == wide[mask][0]
        steadiness = np.count_nonzero(fine[mask] > HIGH_CUT) / np.count_nonzero(around)
        yield Blob(soft_mask * (mask | (around & (labels == 0))), steadiness)
