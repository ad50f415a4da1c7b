"""Whether one thumbnail is a copy of another.

Once they are aligned, their fine detail must agree all over. Every tile that has detail counts
alike, so a shared outline, such as a page's margins or a microscope's round field, is not enough.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.copies import refine_crops

MOST_UNEXPLAINED = 0.15
MOST_CHANGE = 0.3
LEAST_AGREEMENT = 0.935
"""Catalogue photographs of two models of one motorbike reach 0.93."""
TILES = 6
BLUR = 0.7
"""In pixels. Finer detail is aliased, and so differs between crops."""
NOISE = 0.3
"""Variance of detail, in grey levels squared, that rounding and compression can leave."""
GLARE = 250
LEAST_TILES = 6
LEAST_TILES_IF_CROPPED = 18
"""Of 36. Any plain shape on a plain ground is a crop of any other, so that takes more evidence."""
MOST_HUE_CLASH = 0.25
LOBES = 3

Pictures = NDArray[np.float32]


def are_copies(
    thumbnails: NDArray[np.uint8],
    tints: NDArray[np.uint8],
    pairs: NDArray[np.int64],
    guesses: NDArray[np.float64],
) -> NDArray[np.bool_]:
    """Judge each (original, copy) of rows, given roughly the crop that the copy would be."""
    crops = guesses.copy()
    verdicts = refine_crops(thumbnails, pairs, crops) <= MOST_UNEXPLAINED
    change = np.abs(crops - (1, 0, 1, 0)).max(axis=1)
    verdicts &= change < MOST_CHANGE
    if not verdicts.any():
        return verdicts
    (originals, copies), crops = pairs[verdicts].T, crops[verdicts]
    agreement, tiles = _agreement(
        cropped(thumbnails[originals], crops), thumbnails[copies].astype(np.float32)
    )
    aligned_tints = np.stack([cropped(tints[originals, ..., band], crops) for band in (0, 1)], -1)
    verdicts[verdicts] = (
        (agreement >= LEAST_AGREEMENT)
        & (tiles >= np.where(change[verdicts] < 0.01, LEAST_TILES, LEAST_TILES_IF_CROPPED))
        & (_hue_clash(aligned_tints - 128, tints[copies] - np.float32(128)) <= MOST_HUE_CLASH)
    )
    return verdicts


def cropped(pictures: NDArray[np.uint8], crops: NDArray[np.float64]) -> Pictures:
    """Return each square picture's crop at the same size, by Lanczos's filter."""
    side = pictures.shape[1]
    centres = (np.arange(side) + 0.5) / side - 0.5
    points = (crops[:, 0::2, None] * centres + crops[:, 1::2, None] + 0.5) * side - 0.5
    points = points.clip(0, side - 1).astype(np.float32)[..., None]
    taps = np.floor(points) + np.arange(1 - LOBES, 1 + LOBES, dtype=np.float32)
    weights = np.sinc(points - taps) * np.sinc((points - taps) / LOBES)
    matrices = np.zeros((len(crops), 2, side, side + 2 * LOBES), np.float32)
    weights /= weights.sum(axis=3, keepdims=True)
    np.put_along_axis(matrices, taps.astype(np.int64) + LOBES, weights, axis=3)
    padded = np.pad(pictures, ((0, 0), (LOBES, LOBES), (LOBES, LOBES)), mode="edge")
    return np.asarray(matrices[:, 1] @ padded.astype(np.float32) @ matrices[:, 0].mT)


def _burnt_out_like(pictures: Pictures, others: Pictures) -> Pictures:
    """Flatten as many of the brightest pixels as brightening has flattened in the other."""
    last = np.maximum((others < GLARE).sum(axis=(1, 2)) - 1, 0)
    ceilings = np.sort(pictures.reshape(len(pictures), -1))[np.arange(len(pictures)), last]
    return np.asarray(np.minimum(pictures, ceilings[:, None, None]))


def _detail(pictures: Pictures) -> Pictures:
    """Return the inner pixels, blurred a little, less the mean of the 3 × 3 around each."""
    side = pictures.shape[1]
    pixels = np.arange(-LOBES, side + LOBES, dtype=np.float32)
    blur = np.exp(-0.5 * ((pixels[LOBES:-LOBES, None] - pixels) / BLUR) ** 2)
    # Slopes carry on past the edge, or a plain gradient would have detail there.
    extend = np.pad(
        np.eye(side, dtype="f4"), ((LOBES, LOBES), (0, 0)), "reflect", reflect_type="odd"
    )
    blur = blur / blur.sum(axis=1, keepdims=True) @ extend
    inner, around = blur[1:-1], (blur[:-2] + blur[1:-1] + blur[2:]) / 3
    return np.asarray(inner @ pictures @ inner.T - around @ pictures @ around.T)


def _tile_means(values: Pictures) -> NDArray[np.float32]:
    side = values.shape[1] // TILES
    averaging = np.repeat(np.eye(TILES, dtype=np.float32), side, axis=0) / side
    return np.asarray((averaging.T @ values @ averaging).reshape(-1, TILES**2))


def _agreement(originals: Pictures, copies: Pictures) -> tuple[NDArray[np.float32], ...]:
    """Return the mean correlation of the tiles that have detail, and about how many do."""
    first = _detail(_burnt_out_like(originals, copies))
    second = _detail(_burnt_out_like(copies, originals))
    shared, *variances = (
        _tile_means(one * other) - _tile_means(one) * _tile_means(other)
        for one, other in ((first, second), (first, first), (second, second))
    )
    correlation = (shared + NOISE) / np.sqrt((variances[0] + NOISE) * (variances[1] + NOISE))
    strongest = np.maximum(*variances)
    weights = strongest**2 / (strongest**2 + NOISE**2)
    tiles = weights.sum(axis=1)
    return (weights * correlation).sum(axis=1) / (tiles + 1e-6), tiles


def _hue_clash(first: Pictures, second: Pictures) -> NDArray[np.float32]:
    """From 0, for the same hues or none, to 2, for opposite ones."""
    strength = (np.linalg.norm(first, axis=3) * np.linalg.norm(second, axis=3)).mean(axis=(1, 2))
    return np.asarray((strength - np.vecdot(first, second).mean(axis=(1, 2))) / (strength + 25))
