"""Pairs of images that may be copies, found without comparing all pairs.

Each image has a 128-bit sketch of its coarse layout, for the whole and for each of a few crops.
The whole images are sorted by some of those bits, many times over, and each sketch is compared
only with its neighbours in each order.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from findling.stages.duplicates.comparison import MAX_CHANGE, cropped
from findling.stages.duplicates.thumbnails import SIDE
from findling.stages.kernels.copies import offer_neighbours, refine_crops

VIEWS = np.array(
    [
        (1, 0, 1, 0),
        (0.8, 0, 0.8, 0),
        *((0.9, x, 0.9, y) for x in (-0.045, 0, 0.045) for y in (-0.045, 0, 0.045)),
    ]
)
"""Crops, as `kernels.copies` writes them. The first is the whole."""
WORDS = 2
FREQUENCIES = 10
ORDERS = 16
REACH = 6
MAX_DIFFERING_BITS = 22
CANDIDATES = 3


@functools.cache
def _projections() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return (pixel, view × wave), the views' low cosine waves, and (wave, bit), random planes."""
    waves = np.array([(u, v) for u in range(FREQUENCIES) for v in range(FREQUENCIES - u)][1:])
    centres = (np.arange(SIDE) + 0.5) / SIDE - 0.5
    bases = []
    for x_scale, x_shift, y_scale, y_shift in VIEWS:
        x, y = (centres - x_shift) / x_scale + 0.5, (centres - y_shift) / y_scale + 0.5
        window = np.sqrt(np.outer(*(np.sin(np.pi * p.clip(0, 1)).clip(0) for p in (y, x))))
        down, across = (
            np.cos(np.pi * np.outer(p, k)) for p, k in zip((y, x), waves.T, strict=True)
        )
        # Photographs are strongest at the lowest frequencies, where they also differ least.
        basis = window[..., None] * down[:, None] * across * np.hypot(*waves.T)
        basis -= window[..., None] * basis.sum(axis=(0, 1)) / window.sum()
        bases.append(basis.reshape(SIDE * SIDE, -1))
    planes = np.random.default_rng(0).normal(size=(64 * WORDS, len(waves)))
    return np.hstack(bases).astype(np.float32), np.linalg.qr(planes)[0].T.astype(np.float32)


def sketches(thumbnails: NDArray[np.uint8 | np.float32]) -> NDArray[np.uint64]:
    """Return (image, view, word)."""
    bases, planes = _projections()
    waves = thumbnails.reshape(-1, SIDE * SIDE).astype(np.float32) @ bases
    bits = np.packbits(waves.reshape(-1, len(planes)) @ planes > 0, axis=1)
    return bits.view(np.uint64).reshape(-1, len(VIEWS), WORDS)


def closest(
    views: NDArray[np.uint64], asking: NDArray[np.int64], groups: NDArray[np.int64]
) -> NDArray[np.int32]:
    """Return (image, candidate): close images of other groups, or -1."""
    slots = np.full((len(views), CANDIDATES, 2), (MAX_DIFFERING_BITS + 1, -1), np.int32)
    octets, random = views.view(np.uint8), np.random.default_rng(0)
    for leading in range(ORDERS):
        others = random.choice(np.arange(1, 8 * WORDS), 3, replace=False)
        chosen = (leading + np.append(others, 0)) % (8 * WORDS)
        keys = octets.take(chosen, axis=2).view("<u4")[..., 0]
        order = np.argsort(keys[:, 0].astype(np.uint64) << 32 | np.arange(len(keys), dtype="u8"))
        asked = keys if len(asking) == len(keys) else keys[asking]
        offer_neighbours(
            asking,
            asked,
            views,
            order,
            keys[order, 0],
            groups,
            REACH,
            MAX_DIFFERING_BITS + 1,
            slots,
        )
    return slots[..., 1]


def likeliest_view(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Return the view of each `first` that is most like all of `second`, or `~` the reverse."""
    differing = np.hstack([first ^ second[:, :1], second ^ first[:, :1]])
    view = np.bitwise_count(differing).sum(axis=2).argmin(axis=1).astype(np.int32)
    return np.asarray(np.where(view < len(VIEWS), view, ~(view - len(VIEWS))))


def foreground_sketches(
    thumbnails: NDArray[np.uint8], background: NDArray[np.uint8]
) -> NDArray[np.uint64]:
    """Return (image, 1, word): where frames of one scene, cropped or not, leave its background."""
    both, count = np.concatenate([thumbnails, background[None]]), len(thumbnails)
    views = sketches(both)
    crops = VIEWS[np.bitwise_count(views[-1] ^ views[:-1, :1]).sum(axis=2).argmin(axis=1)]
    pairs = np.stack([np.full(count, count), np.arange(count)], axis=1)
    refine_crops(both, pairs, crops)
    crops[np.abs(crops - VIEWS[0]).max(axis=1) >= MAX_CHANGE] = VIEWS[0]
    frames, behind = (
        each - each.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
        for each in (thumbnails, cropped(both[pairs[:, 0]], crops))
    )
    exposures = (frames * behind).sum(axis=(1, 2)) / ((behind * behind).sum(axis=(1, 2)) + 1e-3)
    left = frames - exposures[:, None, None] * behind
    left[:, [0, -1]] = left[:, :, [0, -1]] = 0  # the rim fills what a crop has cut off
    inverse = np.stack([np.ones((count, 2)), -crops[:, 1::2]], axis=2) / crops[:, 0::2, None]
    return sketches(cropped(left, inverse.reshape(-1, 4)))[:, :1]
