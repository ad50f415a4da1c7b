"""Sample seed patches, favouring strong edges, and uniform windows for learning statistics."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from findling.stages.context.pyramid import CODES, Level, mirror
from findling.stages.kernels.context.windows import PATCH

_LEVEL_STEP = 4
_BOX = PATCH + 2
_MAX_COVER = 0.6
_TAPS = np.exp(-0.5 * ((np.arange(PATCH) - (PATCH - 1) / 2) / (_BOX / 3)) ** 2)


def sample_patches(
    levels: Sequence[Level], count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return up to `count` patches as (patch, 3): level, x and y.

    On every fourth level, eight candidates are drawn per patch-sized area, with probability
    proportional to the squared gradient near their centre. A candidate is dropped if an earlier one
    covers more than 0.6 of it. The result is a uniform sample of the remaining candidates.
    """
    candidates = [
        (index, x, y)
        for index in range(0, len(levels), _LEVEL_STEP)
        for x, y in _draw(levels[index], rng)
    ]
    chosen = rng.permutation(len(candidates))[:count]
    return np.array(candidates, dtype=np.int64).reshape(-1, 3)[chosen]


def _draw(level: Level, rng: np.random.Generator) -> NDArray[np.int64]:
    corners = level.corners()
    if not len(corners):
        return corners
    windows = sliding_window_view(level.texture, (PATCH, PATCH))[corners[:, 1], corners[:, 0]]
    energy = windows @ _TAPS @ _TAPS
    rows, columns = level.shape
    draws = 8 * (rows + 2) * (columns + 2) // _BOX**2
    drawn = corners[rng.choice(len(corners), draws, p=energy / energy.sum())]
    shared = np.maximum(_BOX - np.abs(drawn[:, None] - drawn), 0).prod(axis=-1)
    covers = shared > _MAX_COVER * _BOX**2
    kept = np.ones(draws, dtype=bool)
    for draw in range(draws):
        if kept[draw]:
            kept[draw + 1 :] &= ~covers[draw, draw + 1 :]
    return np.asarray(drawn[kept])


def sample_corners(
    levels: Sequence[Level], count: int, side: int, rng: np.random.Generator, *, textured: bool
) -> Iterator[tuple[Level, NDArray[np.int64]]]:
    """Choose up to `count` distinct windows, uniformly over all levels; yield them by level."""
    corners = [level.corners(side, textured=textured) for level in levels]
    chosen = rng.permutation(sum(map(len, corners))) < count
    for level, found in zip(levels, corners, strict=True):
        if chosen[: len(found)].any():
            yield level, found[chosen[: len(found)]]
        chosen = chosen[len(found) :]


def sample_windows(
    levels: Sequence[Level], count: int, side: int, rng: np.random.Generator, *, textured: bool
) -> NDArray[np.uint8]:
    """Return `sample_corners` as (window, side, side, 32), each mirrored with probability ½."""
    cut = [np.empty((0, side, side, CODES), dtype=np.uint8)]
    for level, corners in sample_corners(levels, count, side, rng, textured=textured):
        every = sliding_window_view(level.codes, (side, side, CODES))
        cut.append(every[corners[:, 1], corners[:, 0], 0])
    windows = np.concatenate(cut)
    flipped = rng.random(len(windows)) < 0.5
    windows[flipped] = mirror(windows[flipped])
    return windows
