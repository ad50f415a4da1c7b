"""Square windows of HOG cells, split into an even part and an odd part under mirroring."""

import math

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.context.hog import CHANNELS, MIRRORED_CHANNELS
from findling.stages.kernels.jit import kernel, leaf
from findling.stages.kernels.simd import WIDTH

PATCH = 8
"""Cells along the side of a patch."""
HALF = PATCH * PATCH * CHANNELS // 2
"""Values in each of a window's two parts."""
_RUN = PATCH // 2 * CHANNELS
_ROOT_HALF = math.sqrt(0.5)


@kernel
def fold_windows(
    features: NDArray[np.float32],
    corners: NDArray[np.int64],
    normalise: bool,
    centre: NDArray[np.float32],
) -> NDArray[np.float32]:
    """Return the windows of `features` (row, column, 31) at `corners` (x, y), as (2, window, 992).

    With a the left half of a window and b the left half of its mirror image, the parts are
    (a + b) / √2 and (a - b) / √2. That is a rotation, so lengths and dot products are kept, and
    mirroring merely negates the second part. If `normalise`, each window first loses its own mean
    and is scaled to length 1 (its length counts as at least 1e-7). Last, `centre` (992,) is
    taken from the first part.
    """
    rows, columns = features.shape[:2]
    mirrored = np.empty_like(features)
    sums, squares = np.zeros((rows, columns)), np.zeros((rows, columns))
    for y in range(rows):
        for x in range(columns):
            for channel in range(CHANNELS):
                value = features[y, x, MIRRORED_CHANNELS[channel]]
                mirrored[y, columns - 1 - x, channel] = value
                sums[y, x] += value
                squares[y, x] += float(value) ** 2
    parts = np.empty((2, len(corners), HALF), dtype=np.float32)
    plain, flipped, flat = features.reshape(-1), mirrored.reshape(-1), parts.reshape(-1)
    for window in range(len(corners)):
        x, y = corners[window, 0], corners[window, 1]
        mean, scale = 0.0, _ROOT_HALF
        if normalise:
            total = square = 0.0
            for row in range(y, y + PATCH):
                for column in range(x, x + PATCH):
                    total += sums[row, column]
                    square += squares[row, column]
            mean = total / (2 * HALF)
            scale /= max(math.sqrt(max(square - total * mean, 0.0)), 1e-7)
        starts = (y * columns + x) * CHANNELS, (y * columns + columns - PATCH - x) * CHANNELS
        _fold(plain, flipped, starts, columns * CHANNELS, mean, scale, centre, flat, window * HALF)
    return parts


@leaf
def _fold(
    plain: NDArray[np.float32],
    flipped: NDArray[np.float32],
    starts: tuple[int, int],
    pitch: int,
    mean: float,
    scale: float,
    centre: NDArray[np.float32],
    parts: NDArray[np.float32],
    target: int,
) -> None:
    for row in range(PATCH):
        for step in range(0, _RUN, WIDTH):
            k = min(step, _RUN - WIDTH)  # the last lanes overlap those before them
            a = simd.load(plain, starts[0] + row * pitch + k)
            b = simd.load(flipped, starts[1] + row * pitch + k)
            at = row * _RUN + k
            simd.store(parts, target + at, (a + b - 2 * mean) * scale - simd.load(centre, at))
            simd.store(parts, len(parts) // 2 + target + at, (a - b) * scale)


@kernel
def keep_best(
    even: NDArray[np.float32],
    odd: NDArray[np.float32],
    scales: NDArray[np.float32],
    mirrors: bool,
    offset: int,
    scores: NDArray[np.float32],
    choices: NDArray[np.int32],
) -> None:
    """Update each seed's best score and best window, in place, with a batch of windows.

    `even` and `odd` (window, seed) are the two parts' dot products, and `scales` (window,)
    multiplies them. `scores` and `choices` are (seed,); a choice is 2 × (offset + window) + flip.
    Ties go to the earlier window, then to the unmirrored one.
    """
    for window in range(len(even)):
        scale, choice = scales[window], 2 * (offset + window)
        for seed in range(len(scores)):
            flip = mirrors & (odd[window, seed] < 0)
            part = -odd[window, seed] if flip else odd[window, seed]
            score = (even[window, seed] + part) * scale
            better = score > scores[seed]
            choices[seed] = choice + flip if better else choices[seed]
            scores[seed] = score if better else scores[seed]
