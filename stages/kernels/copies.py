"""Kernels for near-duplicate images: Hamming search among hashes, and thumbnail alignment.

A crop is (x scale, x shift, y scale, y shift): the copy's point p lies at scale × p + shift in the
original, where both images run from -½ to ½.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel, leaf

_MAX_ITERATIONS = 6
_MIN_STEP = 2e-3


@leaf
def _popcount(word: np.uint64) -> int:
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + ((word >> np.uint64(2)) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return int(np.multiply(word, np.uint64(0x0101010101010101)) >> np.uint64(56))


@leaf
def _insert_candidate(slots: NDArray[np.int32], image: int, other: int, distance: int) -> None:
    """Keep an image's closest other images, each once, as rows of (distance, other image)."""
    worst = 0
    for slot in range(slots.shape[1]):
        if slots[image, slot, 1] == other:
            worst = slot
            break
        if slots[image, slot, 0] > slots[image, worst, 0]:
            worst = slot
    if distance < slots[image, worst, 0]:
        slots[image, worst, 0] = distance
        slots[image, worst, 1] = other


@kernel
def update_candidates(
    queries: NDArray[np.int64],
    query_keys: NDArray[np.uint32],
    hashes: NDArray[np.uint64],
    order: NDArray[np.int64],
    keys: NDArray[np.uint32],
    groups: NDArray[np.int64],
    window: int,
    limit: int,
    slots: NDArray[np.int32],
) -> None:
    """Compare each query's hashes with the `window` images on either side in one sort order.

    `hashes` is (image, view, 2), where view 0 is the uncropped image. `keys` are the sorted keys of
    the images in `order`, and `query_keys` is (query, view). A pair from different groups that
    differs in fewer than `limit` bits enters both images' `slots`: (image, slot, 2).
    """
    uncropped = np.empty((len(order), 2), np.uint64)
    shift = 32 - int(np.log2(len(order) + 1))
    starts = np.zeros((1 << (32 - shift)) + 1, np.int32)  # where each prefix of a key starts
    for at in range(len(order)):
        uncropped[at, 0] = hashes[order[at], 0, 0]
        uncropped[at, 1] = hashes[order[at], 0, 1]
        starts[(np.int64(keys[at]) >> shift) + 1] += 1
    for prefix in range(1, len(starts)):
        starts[prefix] += starts[prefix - 1]
    for row, image in enumerate(queries):
        for view in range(hashes.shape[1]):
            key = query_keys[row, view]
            prefix = int(np.int64(key) >> shift)
            low, high = starts[prefix], starts[prefix + 1]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
            first, second = hashes[image, view, 0], hashes[image, view, 1]
            for at in range(max(low - window, 0), min(low + window, len(order))):
                distance = _popcount(first ^ uncropped[at, 0]) + _popcount(
                    second ^ uncropped[at, 1]
                )
                if distance < limit and groups[order[at]] != groups[image]:
                    _insert_candidate(slots, image, order[at], distance)
                    _insert_candidate(slots, order[at], image, distance)


@leaf
def _sample(picture: NDArray[np.uint8], x: float, y: float) -> tuple[float, float, float]:
    """Return the interpolated value and its x and y gradients. Points are clamped to the image."""
    side = len(picture)
    column = min(max((x + 0.5) * side - 0.5, 0.0), side - 1.0)
    row = min(max((y + 0.5) * side - 0.5, 0.0), side - 1.0)
    left, top = min(int(column), side - 2), min(int(row), side - 2)
    a, b = np.float64(picture[top, left]), np.float64(picture[top, left + 1])
    c, d = np.float64(picture[top + 1, left]), np.float64(picture[top + 1, left + 1])
    across, down = column - left, row - top
    upper, lower = a + (b - a) * across, c + (d - c) * across
    slope = (b - a) * (1 - down) + (d - c) * down
    return upper + (lower - upper) * down, slope * side, (lower - upper) * side


@leaf
def _solve(system: NDArray[np.float64]) -> None:
    """Gauss-Jordan on positive definite equations; the last column becomes the solution."""
    size = len(system)
    for pivot in range(size):
        for column in range(size, pivot - 1, -1):
            system[pivot, column] /= system[pivot, pivot]
        for row in range(size):
            if row != pivot:
                for column in range(size, pivot - 1, -1):
                    system[row, column] -= system[row, pivot] * system[pivot, column]


@kernel
def refine_crops(
    thumbnails: NDArray[np.uint8], pairs: NDArray[np.int64], crops: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Refine, in place, the crop of each (original, copy) by Lucas-Kanade (Gauss-Newton) steps.

    Gain and offset are fitted too. Returns the unexplained fraction of each copy's variance.
    """
    side = thumbnails.shape[1]
    unexplained = np.ones(len(pairs))
    system, terms = np.empty((6, 7)), np.ones(7)
    for pair in range(len(pairs)):
        original, copy, crop = thumbnails[pairs[pair, 0]], thumbnails[pairs[pair, 1]], crops[pair]
        for _ in range(_MAX_ITERATIONS):
            system[:] = 0
            squares = 0.0
            for row in range(2, side - 2, 2):
                for column in range(2 + row // 2 % 2, side - 2, 2):
                    x, y = (column + 0.5) / side - 0.5, (row + 0.5) / side - 0.5
                    value, dx, dy = _sample(original, crop[0] * x + crop[1], crop[2] * y + crop[3])
                    terms[0], terms[1], terms[2], terms[3] = dx * x, dx, dy * y, dy
                    terms[4], terms[6] = value, copy[row, column]
                    squares += terms[6] * terms[6]
                    for i in range(6):
                        for j in range(7):
                            system[i, j] += terms[i] * terms[j]
            variance = squares - system[5, 6] ** 2 / system[5, 5]
            for i in range(6):
                terms[i] = system[i, 6]
                system[i, i] += 1e-3
            _solve(system)
            for i in range(6):
                squares -= terms[i] * system[i, 6]
            terms[5], gain = 1, system[4, 6]
            unexplained[pair] = squares / (variance + 1e-3) if gain > 0.1 else 1.0
            if unexplained[pair] > 0.4:
                break
            moved = 0.0
            for i in range(4):
                crop[i] += system[i, 6] / gain
                moved = max(moved, abs(system[i, 6] / gain))
            if moved < _MIN_STEP:
                break
    return unexplained
