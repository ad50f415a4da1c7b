"""Sliding-window search for each seed's best match in an image, at all levels and mirrors."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from findling.stages.context.pyramid import Level
from findling.stages.context.whitening import Whitening, lengths
from findling.stages.kernels.context.windows import keep_best

_WINDOWS_AT_ONCE = 2048


def best_windows(
    levels: Sequence[Level], whitening: Whitening, detectors: NDArray[np.float32], *, mirrors: bool
) -> tuple[NDArray[np.float32], NDArray[np.int16]]:
    """Search one image's textured windows with `Whitening.detectors`.

    Returns scores (seed,), which are -inf if there is no such window, and (seed, 4): level, x, y
    and flip. Ties go to the finest level, then reading order, then the unmirrored window.
    """
    seeds = detectors.shape[2]
    scores = np.full(seeds, -np.inf, dtype=np.float32)
    choices = np.zeros(seeds, dtype=np.int32)
    corners = [level.corners() for level in levels]
    searched = 0
    for parts in _batches(levels, corners, whitening):
        even, odd = parts[0] @ detectors[0], parts[1] @ detectors[1]
        scales = np.ones(len(even), dtype=np.float32)
        if whitening.metric == "cosine":
            whitening.whiten_in_place(parts)
            scales /= lengths(parts)
        keep_best(even, odd, scales, mirrors, searched, scores, choices)
        searched += len(even)
    if not searched:
        return scores, np.zeros((seeds, 4), dtype=np.int16)
    level_of = np.repeat(np.arange(len(levels)), [len(found) for found in corners])
    window, flip = np.divmod(choices, 2)
    places = np.column_stack([level_of[window], np.concatenate(corners)[window], flip])
    return scores, places.astype(np.int16)


def _batches(
    levels: Sequence[Level], corners: Sequence[NDArray[np.int64]], whitening: Whitening
) -> Iterator[NDArray[np.float32]]:
    """Yield centred windows in order, joining coarse levels since small products are slow."""
    pending: list[NDArray[np.float32]] = []
    for level, found in zip(levels, corners, strict=True):
        for start in range(0, len(found), _WINDOWS_AT_ONCE):
            pending.append(whitening.centred(level, found[start : start + _WINDOWS_AT_ONCE]))
            if sum(parts.shape[1] for parts in pending) >= _WINDOWS_AT_ONCE // 4:
                yield pending[0] if len(pending) == 1 else np.concatenate(pending, axis=1)
                pending = []
    if pending:
        yield np.concatenate(pending, axis=1)


def keep_top(
    scores: NDArray[np.float32], places: NDArray[np.int32], count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Keep each seed's `count` best of scores (seed, hit) and places (seed, hit, 5), best first.

    Ties keep their order, so merging in parts gives the same as merging at once.
    """
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(places, order[..., None], 1)
