"""Finds candidate pairs of near-duplicates by locality-sensitive hashing.

Each image has a 128-bit hash for each of a few crops (views): the signs of random projections of
its low DCT coefficients. Images are sorted by several selections of those bits, and each hash is
compared only with its neighbours in each order (after Charikar, 2002).
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from findling.stages.duplicates.comparison import MAX_CROP_CHANGE, Bytes, Ids, cropped, refine_crops
from findling.storage_schemas.schemas.common import THUMBNAIL_SIDE as SIDE

VIEWS = np.array(
    [
        (1, 0, 1, 0),
        (0.8, 0, 0.8, 0),
        *((0.9, x, 0.9, y) for x in (-0.045, 0, 0.045) for y in (-0.045, 0, 0.045)),
    ]
)
"""The crops that are hashed, as `comparison.py` defines them. The first is the whole image."""
WORDS = 2
FREQUENCIES = 10
PERMUTATIONS = 16
WINDOW = 6
MAX_DIFFERING_BITS = 22
CANDIDATES = 3
QUERY_BATCH = 2048
_OTHER, _NO_MATCH = (1 << 32) - 1, (1 << 40) - 1
"""A match is one number: the distance, and in its low 32 bits the other image."""

Hashes = NDArray[np.uint64]


@functools.cache
def _projections() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the DCT bases, (pixel, view × frequency), and hyperplanes, (frequency, bit)."""
    frequencies = np.array([(u, v) for u in range(FREQUENCIES) for v in range(FREQUENCIES - u)][1:])
    centres = (np.arange(SIDE) + 0.5) / SIDE - 0.5
    bases = []
    for x_scale, x_shift, y_scale, y_shift in VIEWS:
        x, y = (centres - x_shift) / x_scale + 0.5, (centres - y_shift) / y_scale + 0.5
        window = np.sqrt(np.outer(*(np.sin(np.pi * p.clip(0, 1)).clip(0) for p in (y, x))))
        down, across = (
            np.cos(np.pi * np.outer(p, k)) for p, k in zip((y, x), frequencies.T, strict=True)
        )
        # Photographs are strongest at the lowest frequencies, where they also differ least.
        basis = window[..., None] * down[:, None] * across * np.hypot(*frequencies.T)
        basis -= window[..., None] * basis.sum(axis=(0, 1)) / window.sum()
        bases.append(basis.reshape(SIDE * SIDE, -1))
    planes = np.random.default_rng(0).normal(size=(64 * WORDS, len(frequencies)))
    return np.hstack(bases).astype(np.float32), np.linalg.qr(planes)[0].T.astype(np.float32)


def perceptual_hashes(thumbnails: NDArray[np.uint8 | np.float32]) -> Hashes:
    """Return (image, view, word) hashes of (image, SIDE, SIDE) thumbnails."""
    bases, planes = _projections()
    coefficients = thumbnails.reshape(-1, SIDE * SIDE).astype(np.float32) @ bases
    bits = np.packbits(coefficients.reshape(-1, len(planes)) @ planes > 0, axis=1)
    return bits.view(np.uint64).reshape(-1, len(VIEWS), WORDS)


def nearest_candidates(hashes: Hashes, queries: Ids, groups: Ids) -> Ids:
    """Return (image, candidate): the closest images of other groups by Hamming distance, or -1."""
    closest, random = np.full((len(hashes), CANDIDATES), _NO_MATCH), np.random.default_rng(0)
    for leading in range(PERMUTATIONS):
        following = random.choice(np.arange(1, 8 * WORDS), 3, replace=False)
        chosen = (leading + np.append(following, 0)) % (8 * WORDS)
        keys = hashes.view(np.uint8).take(chosen, axis=2).view("<u4")[..., 0]
        order = np.argsort(keys[:, 0], kind="stable")
        sorted_keys, wholes = keys[order, 0], hashes[order, 0]
        windows = sliding_window_view(np.pad(wholes[:, 0], WINDOW, "edge"), 2 * WINDOW)
        for batch in np.array_split(queries, 1 + len(queries) // QUERY_BATCH):
            places = np.searchsorted(sorted_keys, keys[batch].ravel())
            views = hashes[batch].reshape(-1, WORDS)
            # The first word alone rules out nearly every neighbour.
            is_near = np.bitwise_count(windows[places] ^ views[:, :1]) <= MAX_DIFFERING_BITS
            rows, steps = np.divmod(np.flatnonzero(is_near), 2 * WINDOW)
            near = (places[rows] + steps - WINDOW).clip(0, len(order) - 1)
            bits = np.bitwise_count(views[rows] ^ wholes[near]).sum(axis=1, dtype=np.int64)
            pairs = np.stack([batch[rows // hashes.shape[1]], order[near]])
            is_match = (bits <= MAX_DIFFERING_BITS) & np.not_equal(*groups[pairs])
            pairs, bits = pairs[:, is_match], bits[is_match]
            _keep_closest(closest, pairs.ravel(), (bits << 32 | pairs[::-1]).ravel())
    return np.where(closest == _NO_MATCH, -1, closest & _OTHER)


def _keep_closest(closest: Ids, images: Ids, matches: Ids) -> None:
    """Merge matches into their images' rows of `closest`, which hold each other image once."""
    is_closer = matches < closest[images, -1]
    changed = np.unique(images[is_closer])
    images = np.append(images[is_closer], changed.repeat(CANDIDATES))
    matches = np.append(matches[is_closer], closest[changed])
    closest[changed] = _NO_MATCH
    for slot in closest.T:
        np.minimum.at(slot, images, matches)
        is_left = matches & _OTHER != slot[images] & _OTHER
        images, matches = images[is_left], matches[is_left]


def foreground_hashes(thumbnails: Bytes, background: Bytes) -> Hashes:
    """Return (image, 1, word) hashes of a scene's frames, after subtracting its background."""
    backgrounds, count = np.broadcast_to(background, thumbnails.shape), len(thumbnails)
    hashes = perceptual_hashes(np.concatenate([thumbnails, background[None]]))
    crops = VIEWS[np.bitwise_count(hashes[-1] ^ hashes[:-1, :1]).sum(axis=2).argmin(axis=1)]
    refine_crops(backgrounds, thumbnails, crops)
    crops[np.abs(crops - VIEWS[0]).max(axis=1) >= MAX_CROP_CHANGE] = VIEWS[0]
    frames, aligned = (
        each - each.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
        for each in (thumbnails, cropped(backgrounds, crops))
    )
    exposures = (frames * aligned).sum(axis=(1, 2)) / ((aligned * aligned).sum(axis=(1, 2)) + 1e-3)
    residual = frames - exposures[:, None, None] * aligned
    residual[:, [0, -1]] = residual[:, :, [0, -1]] = 0  # the rim fills what a crop has cut off
    inverse = np.stack([np.ones((count, 2)), -crops[:, 1::2]], axis=2) / crops[:, 0::2, None]
    return perceptual_hashes(cropped(residual, inverse.reshape(-1, 4)))[:, :1]
