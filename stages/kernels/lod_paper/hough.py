"""Probabilistic Hough matching (Cho et al. 2015), with one vote per source box in each bin.

A match's offset is the position of the source image's bottom-right corner once one box is stretched
onto the other, and their log area ratio. Matches vote for offset bins, and score by their bin's
votes. Boxes are sorted by aspect ratio, so a box's valid matches are consecutive.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel, leaf

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]

SCALES = 20
PAD = 2
"""Empty bins around the vote grid, so that smoothing needs no bounds checks."""
DEPTH = SCALES + PAD
"""The length of the grid's fastest axis, scale. Consecutive rows share their padding."""
TAPS = (0.3811858, 0.2446874, 0.0647197)

# Rows of an image's `terms`, which have a column for each box.
SOURCE_X, SOURCE_Y, SLOPE_X, SLOPE_Y, START_X, START_Y, SCALE = range(7)


@kernel
def aspect_bands(sides: Integers, others: Integers) -> Integers:
    """Return (box, 2): the range of `others` whose aspect ratio is within a factor of 2."""
    bands = np.empty((len(sides), 2), np.int64)
    low = high = 0
    for box in range(len(sides)):
        width, height = sides[box, 0], sides[box, 1]
        while low < len(others) and 2 * others[low, 0] * height <= others[low, 1] * width:
            low += 1
        while high < len(others) and others[high, 0] * height < 2 * others[high, 1] * width:
            high += 1
        bands[box, 0], bands[box, 1] = low, high
    return bands


@leaf
def _bin(x: float, y: float, scale: float, columns: int, rows: int) -> int:
    """Return an offset's flat index in the grid, or 0 (a padding bin) if it lies outside."""
    z = scale + SCALES // 2
    inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows) & (z >= 0) & (z < SCALES)
    place = ((np.floor(x) + PAD) * (rows + 2 * PAD) + np.floor(y) + PAD) * DEPTH + np.floor(z)
    return np.int32(place if inside else 0.0)  # type: ignore[return-value]


@leaf
def _bins_from(
    source: Doubles,
    box: int,
    target: Doubles,
    low: int,
    high: int,
    grid: Integers,
    out: NDArray[np.uint32],
) -> None:
    """Write to `out` the bins of one source box's matches with target boxes `low` to `high`."""
    x, y, scale = source[SOURCE_X, box], source[SOURCE_Y, box], source[SCALE, box]
    columns, rows = grid[0], grid[1]
    for index in range(high - low):
        other = np.uint64(low + index)
        out[index] = _bin(
            target[START_X, other] + target[SLOPE_X, other] * x,
            target[START_Y, other] + target[SLOPE_Y, other] * y,
            target[SCALE, other] - scale,
            columns,
            rows,
        )


@leaf
def _bins_onto(
    target: Doubles,
    box: int,
    source: Doubles,
    low: int,
    high: int,
    grid: Integers,
    out: NDArray[np.uint32],
) -> None:
    """Write to `out` the bins of the matches of source boxes `low` to `high` with one target."""
    start_x, slope_x = target[START_X, box], target[SLOPE_X, box]
    start_y, slope_y = target[START_Y, box], target[SLOPE_Y, box]
    scale, columns, rows = target[SCALE, box], grid[0], grid[1]
    for index in range(high - low):
        other = np.uint64(low + index)
        out[index] = _bin(
            start_x + slope_x * source[SOURCE_X, other],
            start_y + slope_y * source[SOURCE_Y, other],
            scale - source[SCALE, other],
            columns,
            rows,
        )


@kernel
def _smooth(values: Floats, stride: int, out: Floats) -> None:
    centre, near, far = np.float32(TAPS[0]), np.float32(TAPS[1]), np.float32(TAPS[2])
    a, b, c = values, values[stride:], values[2 * stride :]
    d, e, smooth = values[3 * stride :], values[4 * stride :], out[2 * stride :]
    for at in range(len(e)):
        smooth[at] = centre * c[at] + near * (b[at] + d[at]) + far * (a[at] + e[at])


@kernel
def vote(
    affinity: Floats, source: Doubles, target: Doubles, bands: Integers, grid: Integers
) -> Floats:
    """Return the flat, smoothed vote grid. A source box adds only its best affinity to each bin."""
    size = (grid[0] + 2 * PAD) * (grid[1] + 2 * PAD) * DEPTH
    votes, best = np.zeros(size, np.float32), np.zeros(size, np.float32)
    bins, valid = np.empty(affinity.shape[1], np.uint32), np.empty(affinity.shape[1], np.uint32)
    weights = np.empty(affinity.shape[1], np.float32)
    for box in range(len(affinity)):
        low, high = bands[box, 0], bands[box, 1]
        _bins_from(source, box, target, low, high, grid, bins)
        count = np.uint64(0)
        for index in range(high - low):
            valid[count], weights[count] = bins[index], affinity[box, np.uint64(low + index)]
            count += np.uint64(bins[index] != 0)
        for index in range(np.int64(count)):
            kept, weight = best[valid[index]], weights[index]
            best[valid[index]] = weight if weight > kept else kept
        for place in valid[:count]:
            votes[place] += best[place]
            best[place] = 0
    _smooth(votes, 1, best)
    _smooth(best, DEPTH, votes)
    _smooth(votes, (grid[1] + 2 * PAD) * DEPTH, best)
    best[0] = 0
    return best


@kernel
def strongest_matches(
    affinity: Floats,
    ours: Doubles,
    theirs: Doubles,
    bands: Integers,
    our_grid: Integers,
    their_grid: Integers,
    our_votes: Floats,
    their_votes: Floats,
    limit: int,
) -> tuple[Integers, Floats]:
    """Return the `limit` largest positive scores, summed over both directions, in row-major order.

    Returns their flat indices in `affinity`, and the scores. Ties go to the earlier index. Each
    image's grid and votes are those of the direction in which it is the target.
    """
    rows, columns = affinity.shape
    capacity = 2 * limit + columns
    places, scores = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
    there, back = np.empty(columns, np.uint32), np.empty(columns, np.uint32)
    count, threshold = 0, np.float32(0)
    for box in range(rows):
        low, high = bands[box, 0], bands[box, 1]
        _bins_from(ours, box, theirs, low, high, their_grid, there)
        _bins_onto(ours, box, theirs, low, high, our_grid, back)
        for index in range(high - low):
            support = their_votes[there[index]] + our_votes[back[index]]
            score = affinity[box, np.uint64(low + index)] * support
            if score > threshold:
                places[count], scores[count] = box * columns + low + index, score
                count += 1
        if count > (2 * limit if box < rows - 1 else limit):
            threshold = np.partition(scores[:count], count - limit)[count - limit]
            ties, kept = limit - np.count_nonzero(scores[:count] > threshold), 0
            for index in range(count):
                if scores[index] > threshold or (scores[index] == threshold and ties > 0):
                    ties -= scores[index] == threshold
                    places[kept], scores[kept] = places[index], scores[index]
                    kept += 1
            count = kept
    return places[:count], scores[:count]
