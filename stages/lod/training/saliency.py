"""The first pseudo-labels, which need no model: objects are seldom at a photograph's border.

The mean of inner minus border tokens, over a collection, points from background to objects.
"""

from collections.abc import Iterable

import numpy as np

from findling.stages.lod.head.decoding import resized
from findling.stages.lod.head.layers import Floats, sigmoid

TEMPERATURE = 0.1
"""Of the softmax over cosines by which alike patches share their saliency."""
ZOOM = 4
LOW_THRESHOLD, THRESHOLD, HIGH_THRESHOLD = 0.45, 0.65, 0.75
SHARPNESS = 12
MIN_STABILITY = 0.56
"""A region's area at the high threshold, over that at the low: near 1 for a distinct object."""


def border_contrast(pictures: Iterable[Floats]) -> Floats:
    """Return (channel,), from each picture's tokens as (row, column, channel)."""
    contrasts = []
    for tokens in pictures:
        inner = np.zeros(tokens.shape[:2], bool)
        inner[1:-1, 1:-1] = True
        contrasts.append(tokens[inner].mean(axis=0) - tokens[~inner].mean(axis=0))
    return np.asarray(np.mean(contrasts, axis=0))


def saliency_map(tokens: Floats, contrast: Floats) -> Floats:
    """Return (row, column), from 0 to 1, for unit tokens as (row, column, channel)."""
    flat = tokens.reshape(-1, len(contrast))
    affinity = np.exp((flat @ flat.T - 1) / TEMPERATURE)
    values = affinity @ (flat @ contrast) / affinity.sum(axis=1)
    low, high = np.percentile(values, [2, 98])
    scaled = ((values - low) / max(high - low, 1e-6)).clip(0, 1)
    return np.asarray(scaled.reshape(tokens.shape[:2]), np.float32)


def salient_regions(saliency: Floats) -> list[Floats]:
    """Return the stable connected regions, as soft masks at `ZOOM` times the grid."""
    from scipy import ndimage

    fine = resized(saliency, (saliency.shape[1] * ZOOM, saliency.shape[0] * ZOOM))
    wide = ndimage.label(fine > LOW_THRESHOLD)[0]
    labels, count = ndimage.label(fine > THRESHOLD)
    soft, regions = sigmoid(SHARPNESS * (fine - THRESHOLD)), []
    for label in range(1, count + 1):
        region = labels == label
        around = wide == wide[region][0]
        if np.count_nonzero(fine[region] > HIGH_THRESHOLD) > MIN_STABILITY * around.sum():
            regions.append(soft * (region | (around & (labels == 0))))
    return regions
