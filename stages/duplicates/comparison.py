"""Verifies that one thumbnail is an edited copy of another.

After alignment, their band-passed detail must correlate, tile by tile. All tiles with detail weigh
the same, so a shared outline, such as a page's margins, is not enough. No spot may differ by more
than editing explains, so a shared background is not enough either.

A crop is (x scale, x shift, y scale, y shift): the copy's point p lies at scale × p + shift in the
original, where both images run from -½ to ½.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

MAX_ITERATIONS, MIN_STEP = 6, 2e-3
MAX_UNEXPLAINED = 0.15
MAX_CROP_CHANGE = 0.3
MIN_CORRELATION = 0.935
"""Catalogue photographs of two models of one motorbike reach 0.93."""
TILES = 6
BLUR = 0.7
"""In pixels. Finer detail is aliased, and so differs between crops."""
NOISE = 0.3
"""Variance of detail, in grey levels squared, that rounding and compression can leave."""
SATURATED = 250
MIN_TILES = 6
MIN_TILES_IF_CROPPED = 18
"""Out of 36. Any plain shape on a plain background is a crop of any other, so crops need more."""
MAX_HUE_DISTANCE = 0.25
LOBES = 3
RESAVING_ERROR = 3
"""In grey levels: how far heavy compression can move one spot of a thumbnail."""
CROPPING_ERROR = 0.9
"""Multiplies the local gradient and √(fraction cut off), since a crop aliases differently."""
BRIGHTENING_ERROR = 0.65
"""Multiplies the local brightness and the gain above 1, since sub-pixel highlights saturate."""

Bytes = NDArray[np.uint8]
Ids = NDArray[np.int64]
Images = NDArray[np.float32]
Floats = NDArray[np.float64]
_INNER = np.s_[:, 1:-1, 1:-1]


def mismatches(thumbnails: Bytes, tints: Bytes, pairs: Ids, guesses: Floats) -> Floats:
    """Score each (original, copy) pair of row indices, given an initial guess of its crop.

    The score is at most 1 for a copy, above 1 for the same scene with something changed in it, and
    infinite for a different image.
    """
    mismatch = np.full(len(pairs), np.inf)
    crops = guesses.copy()
    unexplained = refine_crops(thumbnails[pairs[:, 0]], thumbnails[pairs[:, 1]], crops)
    passed = unexplained <= MAX_UNEXPLAINED
    change = np.abs(crops - (1, 0, 1, 0)).max(axis=1)
    passed &= change < MAX_CROP_CHANGE
    if not passed.any():
        return mismatch
    (originals, copies), crops = pairs[passed].T, crops[passed]
    aligned, others = cropped(thumbnails[originals], crops), thumbnails[copies].astype(np.float32)
    correlation, tiles = _tile_correlation(aligned, others)
    aligned_tints = np.stack([cropped(tints[originals, ..., band], crops) for band in (0, 1)], -1)
    passed[passed] = alike = (
        (correlation >= MIN_CORRELATION)
        & (tiles >= np.where(change[passed] < 0.01, MIN_TILES, MIN_TILES_IF_CROPPED))
        & (_hue_distance(aligned_tints - 128, tints[copies] - np.float32(128)) <= MAX_HUE_DISTANCE)
    )
    if alike.any():
        mismatch[passed] = _max_local_error(aligned[alike], others[alike], crops[alike])
    return mismatch


def refine_crops(originals: Bytes, copies: Bytes, crops: Floats) -> Floats:
    """Refine, in place, each copy's crop of its original by Lucas-Kanade (Gauss-Newton) steps.

    Gain and offset are fitted too. Returns the unexplained fraction of each copy's variance.
    """
    side, fitted = originals.shape[1], np.s_[2:-2]
    x = ((np.arange(side, dtype=np.float32) + 0.5) / side - 0.5)[fitted]
    unexplained, moving = np.ones(len(crops)), np.arange(len(crops))
    for _ in range(MAX_ITERATIONS):
        points = _points(crops[moving], side)[..., fitted].clip(0, side - 1.001)
        left = np.eye(side, dtype=np.float32)[points.astype(int)]
        slopes = np.roll(left, 1, axis=3) - left  # bilinear interpolation, as matrices
        weights = left + slopes * (points % 1).astype(np.float32)[..., None]
        pictures = originals[moving].astype(np.float32)
        rows, columns = weights[:, 1] @ pictures, weights[:, 0].mT
        dx, dy = side * (rows @ slopes[:, 0].mT), side * (slopes[:, 1] @ pictures @ columns)
        terms = [dx * x, dx, dy * x[:, None], dy, rows @ columns, copies[moving, fitted, fitted]]
        centred = np.stack(terms, axis=1, dtype=np.float64).reshape(len(moving), 6, len(x) ** 2)
        centred -= centred.mean(axis=2, keepdims=True)
        moments = centred @ centred.mT
        fit = np.linalg.solve(moments[:, :5, :5] + 1e-3 * np.eye(5), moments[:, :5, 5:])[..., 0]
        variance, gain = moments[:, 5, 5], fit[:, 4]
        residual = (variance - np.vecdot(fit, moments[:, 5, :5])) / (variance + 1e-3)
        unexplained[moving] = np.where(gain > 0.1, residual, 1)
        is_alike = unexplained[moving] <= 0.4
        moving, steps = moving[is_alike], fit[is_alike, :4] / gain[is_alike, None]
        crops[moving] += steps
        moving = moving[np.abs(steps).max(axis=1) >= MIN_STEP]
    return unexplained


def cropped(pictures: NDArray[np.uint8 | np.float32], crops: NDArray[np.float64]) -> Images:
    """Resample each square image's crop to the same size, with a Lanczos filter."""
    side = pictures.shape[1]
    points = _points(crops, side).clip(0, side - 1).astype(np.float32)[..., None]
    taps = np.floor(points) + np.arange(1 - LOBES, 1 + LOBES, dtype=np.float32)
    weights = np.sinc(points - taps) * np.sinc((points - taps) / LOBES)
    matrices = np.zeros((len(crops), 2, side, side + 2 * LOBES), np.float32)
    weights /= weights.sum(axis=3, keepdims=True)
    np.put_along_axis(matrices, taps.astype(np.int64) + LOBES, weights, axis=3)
    padded = np.pad(pictures, ((0, 0), (LOBES, LOBES), (LOBES, LOBES)), mode="edge")
    return np.asarray(matrices[:, 1] @ padded.astype(np.float32) @ matrices[:, 0].mT)


def _points(crops: Floats, side: int) -> Floats:
    """Return (crop, x or y, pixel): where each column and row of a crop lies in the original."""
    centres = (np.arange(side) + 0.5) / side - 0.5
    return np.asarray((crops[:, 0::2, None] * centres + crops[:, 1::2, None] + 0.5) * side - 0.5)


def _clip_highlights_like(pictures: Images, others: Images) -> Images:
    """Clip as many of the brightest pixels as are saturated in the other image."""
    last = np.maximum((others < SATURATED).sum(axis=(1, 2)) - 1, 0)
    ceilings = np.sort(pictures.reshape(len(pictures), -1))[np.arange(len(pictures)), last]
    return np.asarray(np.minimum(pictures, ceilings[:, None, None]))


def _band_pass(pictures: Images) -> Images:
    """Return the inner pixels, slightly blurred, minus their 3 × 3 local mean."""
    side = pictures.shape[1]
    pixels = np.arange(-LOBES, side + LOBES, dtype=np.float32)
    blur = np.exp(-0.5 * ((pixels[LOBES:-LOBES, None] - pixels) / BLUR) ** 2)
    # Slopes carry on past the edge, or a plain gradient would have detail there.
    identity = np.eye(side, dtype=np.float32)
    extend = np.pad(identity, ((LOBES, LOBES), (0, 0)), "reflect", reflect_type="odd")
    blur = blur / blur.sum(axis=1, keepdims=True) @ extend
    inner, around = blur[1:-1], (blur[:-2] + blur[1:-1] + blur[2:]) / 3
    return np.asarray(inner @ pictures @ inner.T - around @ pictures @ around.T)


def _tile_means(values: Images) -> NDArray[np.float32]:
    side = values.shape[1] // TILES
    averaging = np.repeat(np.eye(TILES, dtype=np.float32), side, axis=0) / side
    return np.asarray((averaging.T @ values @ averaging).reshape(-1, TILES**2))


def _tile_correlation(originals: Images, copies: Images) -> tuple[NDArray[np.float32], ...]:
    """Return the mean correlation of the tiles that have detail, and about how many do."""
    first = _band_pass(_clip_highlights_like(originals, copies))
    second = _band_pass(_clip_highlights_like(copies, originals))
    shared, *variances = (
        _tile_means(one * other) - _tile_means(one) * _tile_means(other)
        for one, other in ((first, second), (first, first), (second, second))
    )
    correlation = (shared + NOISE) / np.sqrt((variances[0] + NOISE) * (variances[1] + NOISE))
    strongest = np.maximum(*variances)
    weights = strongest**2 / (strongest**2 + NOISE**2)
    tiles = weights.sum(axis=1)
    return (weights * correlation).sum(axis=1) / (tiles + 1e-6), tiles


def _max_local_error(first: Images, second: Images, crops: Floats) -> Floats:
    """Return the largest local difference, as a multiple of what editing could leave there."""
    first, second = (ndimage.gaussian_filter(each, BLUR, axes=(1, 2)) for each in (first, second))
    swap = (first - second).sum(axis=(1, 2), keepdims=True) > 0
    darker, brighter = np.where(swap, second, first), np.where(swap, first, second)
    headroom = (256 - brighter) ** 2
    gain = np.divide(*((headroom * (each + 1)).sum(axis=(1, 2)) for each in (brighter, darker)))
    down, across = np.gradient(darker, axis=(1, 2))
    slope, light = (
        ndimage.maximum_filter(each, 3, axes=(1, 2))[_INNER]
        for each in (np.hypot(down, across), brighter)
    )
    # Frames of one camera differ this little in framing and exposure, and must get no allowance.
    cut = (np.abs(crops - (1, 0, 1, 0)).max(axis=1) - 0.01).clip(0)
    added = (gain - 1.02).clip(0, 0.3)
    added *= (light.max(axis=(1, 2)) / 255) ** 4  # far from white, little has saturated
    allowed = (
        RESAVING_ERROR
        + CROPPING_ERROR * np.sqrt(cut)[:, None, None] * slope
        + BRIGHTENING_ERROR * added[:, None, None] * light
    )
    side = first.shape[1]
    columns, rows = (np.abs(_points(crops, side) - (side - 1) / 2) < side / 2 - 1).swapaxes(0, 1)
    residual = _residual(brighter, darker, (rows[:, :, None] & columns[:, None])[_INNER])
    residual -= ndimage.uniform_filter(residual, 7, axes=(1, 2))
    return np.asarray((np.abs(residual) / allowed).max(axis=(1, 2)))


def _residual(pictures: Images, others: Images, shared: NDArray[np.bool_]) -> Floats:
    """Fit the `shared` inner pixels by the others' tone, framing and blur; return the residual."""
    down, across = np.gradient(others, axis=(1, 2))
    tone, place = others / 128 - 1, np.linspace(-1, 1, others.shape[1], dtype=np.float32)
    terms: list[Any] = [np.ones_like(tone), tone, tone * tone, tone * tone * tone]
    terms += [across, across * place, np.gradient(across, axis=2)]
    terms += [down, down * place[:, None], np.gradient(down, axis=1)]
    basis = np.stack([term[_INNER] * shared for term in terms], axis=1, dtype=np.float64)
    basis = basis.reshape(len(others), len(terms), -1)
    wanted = (pictures[_INNER] * shared).reshape(len(others), -1, 1)
    weights = np.linalg.solve(basis @ basis.mT + 1e-3 * np.eye(len(terms)), basis @ wanted)
    return np.asarray((wanted - basis.mT @ weights).reshape(shared.shape), np.float64)


def _hue_distance(first: Images, second: Images) -> NDArray[np.float32]:
    """From 0, for the same hues or none, to 2, for opposite ones."""
    strength = (np.linalg.norm(first, axis=3) * np.linalg.norm(second, axis=3)).mean(axis=(1, 2))
    return np.asarray((strength - np.vecdot(first, second).mean(axis=(1, 2))) / (strength + 25))
