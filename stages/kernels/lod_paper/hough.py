"""Probabilistic Hough matching (Cho et al. 2015), with one vote per source box in each bin.

A match's offset is the position of the source image's bottom-right corner once one box is stretched
onto the other, and their log area ratio. Matches vote for offset bins, and score by their bin's
votes. Boxes are sorted by aspect ratio, so a box's valid matches are a consecutive *band*.
"""

from typing import NamedTuple

import numpy as np

from findling.stages.kernels.jit import Doubles, Floats, Integers, kernel, leaf

POSITION_BINS = 8000
MIN_CELL = 5
ROWS_AT_ONCE = 48
SCALES = 20
PAD = 2
"""Empty bins around the vote grid, so that smoothing needs no bounds checks."""
DEPTH = SCALES + PAD
"""The length of the grid's fastest axis, scale. Consecutive rows share their padding."""
SPARE = 128
"""The first bins, all padding, take the offsets outside the grid. With one, votes would queue."""
TAPS = (0.3811858, 0.2446874, 0.0647197)

SOURCE_X, SOURCE_Y, SLOPE_X, SLOPE_Y, START_X, START_Y, SCALE = range(7)


class Geometry(NamedTuple):
    """One image's boxes, sorted by aspect ratio."""

    order: Integers
    """Each one's original index."""
    aspects: Doubles
    terms: Doubles
    """(term, box), with the rows that are named above."""
    columns: int
    """This and `rows` are of the vote grid, when the image is the target."""
    rows: int


def geometry_of(boxes: Integers, size: Integers) -> Geometry:
    """`boxes` are whole pixels, at least 2 a side, in an image of `size`: width, height."""
    boxes, size = boxes.astype(np.int64), size.astype(np.int64)
    sides = boxes[:, 2:] - boxes[:, :2] - 1
    aspects = sides[:, 0] / sides[:, 1]
    order = np.argsort(aspects, kind="stable")
    sides, centres = sides[order], (boxes[order, :2] + boxes[order, 2:] + 1) / 2
    cell = max(np.sqrt(4 * size.prod() / POSITION_BINS), MIN_CELL)
    grid = np.floor(2 * size / cell + 0.5).astype(np.int64)
    per_pixel = grid / (2 * size - 1)
    # Exact sums, so that areas whose ratio is a power of 2 fall exactly on their bin's edge.
    fraction, exponent = np.frexp(sides.prod(axis=1))
    scale = np.rint(2.5 * np.log2(fraction) * 2**40) / 2**40 + 2.5 * exponent
    terms = [(size - centres) / sides, sides * per_pixel, (centres - 1) * per_pixel, scale]
    return Geometry(order, aspects[order], np.column_stack(terms).T.copy(), *grid.tolist())


def aspect_bands(source: Geometry, target: Geometry) -> Integers:
    """Return (source box, 2): the range of target boxes whose aspect is within a factor of 2."""
    lows = np.searchsorted(target.aspects, source.aspects / 2, side="right")
    return np.column_stack([lows, np.searchsorted(target.aspects, source.aspects * 2)])


@leaf
def _bin(source: Geometry, box: int, target: Geometry, other: int) -> int:
    """Return the flat index in the grid of a match's offset."""
    ours, a, theirs, b = source.terms, np.uint64(box), target.terms, np.uint64(other)
    x = theirs[START_X, b] + theirs[SLOPE_X, b] * ours[SOURCE_X, a]
    y = theirs[START_Y, b] + theirs[SLOPE_Y, b] * ours[SOURCE_Y, a]
    z = theirs[SCALE, b] - ours[SCALE, a] + SCALES // 2
    columns, rows = target.columns, target.rows
    inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows) & (z >= 0) & (z < SCALES)
    place = ((np.floor(x) + PAD) * (rows + 2 * PAD) + np.floor(y) + PAD) * DEPTH + np.floor(z)
    return np.int32(place if inside else other & (SPARE - 1))  # type: ignore[return-value]


@kernel
def _smooth(values: Floats, stride: int, out: Floats) -> None:
    centre, near, far = np.float32(TAPS[0]), np.float32(TAPS[1]), np.float32(TAPS[2])
    a, b, c = values, values[stride:], values[2 * stride :]
    d, e, smooth = values[3 * stride :], values[4 * stride :], out[2 * stride :]
    for at in range(len(e)):
        smooth[at] = centre * c[at] + near * (b[at] + d[at]) + far * (a[at] + e[at])


@kernel
def vote(
    affinity: Floats, counts: Floats, source: Geometry, target: Geometry, bands: Integers
) -> Floats:
    """Return the flat, smoothed vote grid.

    A source box adds only its best affinity to each bin, times its entry of `counts`.
    """
    size = (target.columns + 2 * PAD) * (target.rows + 2 * PAD) * DEPTH
    votes, best = np.zeros(size, np.float32), np.zeros(size, np.float32)
    bins = np.empty(affinity.shape[1], np.uint32)
    for box in np.flatnonzero(counts):
        low, high = bands[box, 0], bands[box, 1]
        weights, count = affinity[box, low:high], counts[box]
        # A loop of its own is vectorised.
        for index in range(len(weights)):
            bins[index] = _bin(source, int(box), target, low + index)
        for index in range(len(weights)):
            kept, weight = best[bins[index]], weights[index]
            best[bins[index]] = weight if weight > kept else kept
        for index in range(len(weights)):
            place = bins[index]
            votes[place] += count * best[place]
            best[place] = 0
    votes[:SPARE] = 0
    _smooth(votes, 1, best)
    _smooth(best, DEPTH, votes)
    _smooth(votes, (target.rows + 2 * PAD) * DEPTH, best)
    best[:SPARE] = 0
    return best


@kernel
def scores_above(
    least: float,
    affinity: Floats,
    boxes: Integers,
    one: Geometry,
    other: Geometry,
    bands: Integers,
    votes: tuple[Floats, Floats],
) -> tuple[Integers, Floats]:
    """Return the flat indices and scores of those matches of `boxes` that score above `least`.

    A score is the affinity times its bins' `votes`, from `one` to `other` and back.
    """
    width, (forward, backward) = affinity.shape[1], votes
    places, scores = np.empty(len(boxes) * width, np.int64), np.empty(len(boxes) * width, "f4")
    there, back = np.empty(width, np.uint32), np.empty(width, np.uint32)
    count = 0
    for box in boxes:
        low, high = bands[box, 0], bands[box, 1]
        weights = affinity[box, low:high]
        for index in range(len(weights)):
            there[index] = _bin(one, box, other, low + index)
        for index in range(len(weights)):
            back[index] = _bin(other, low + index, one, box)
        for index in range(len(weights)):
            score = weights[index] * (forward[there[index]] + backward[back[index]])
            if score > least:
                places[count], scores[count] = box * width + low + index, score
                count += 1
    return places[:count], scores[:count]


def vote_counts(strengths: Floats, voters: float) -> Floats:
    """Draw at most `voters` boxes, the strong more often, and return how much each box counts.

    That is 1 over its chance, or 0 if it was not drawn, so that the votes are unbiased.
    """
    squares = np.square(np.maximum(strengths, 1e-9), dtype=np.float64)
    chances = np.minimum(voters * squares / squares.sum(), 1)
    is_drawn = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0)
    return np.asarray(is_drawn / chances, np.float32)


def match(
    one: Geometry, other: Geometry, affinity: Floats, limit: int, voters: float = np.inf
) -> tuple[Integers, Integers, Floats]:
    """Return the rows, columns and weights of the pair's `limit` strongest matches.

    The affinities must follow each image's `order`. The returned indices are the original ones.
    """
    ours, theirs = affinity.max(axis=1), affinity.max(axis=0)
    bands = aspect_bands(one, other)
    votes = (
        vote(affinity, vote_counts(ours, voters), one, other, bands),
        vote(affinity.T, vote_counts(theirs, voters), other, one, aspect_bands(other, one)),
    )
    # Rows go by the highest score that they could have, so the last need not be scored.
    ceilings = ours * (votes[0].max() + votes[1].max())
    waiting = np.argsort(-ceilings, kind="stable")
    places, scores, least = np.zeros(0, np.int64), np.zeros(0, np.float32), 0.0
    while len(waiting) and ceilings[waiting[0]] > least:
        rows, waiting = waiting[:ROWS_AT_ONCE], waiting[ROWS_AT_ONCE:]
        found, better = scores_above(least, affinity, rows, one, other, bands, votes)
        places, scores = np.append(places, found), np.append(scores, better)
        if len(scores) > limit:
            least = float(np.partition(scores, -limit)[-limit])
            places, scores = places[scores >= least], scores[scores >= least]
    kept = np.lexsort((places, scores == least))[:limit]  # ties for the last place may be too many
    rows, columns = np.divmod(places[kept], affinity.shape[1])
    return one.order[rows], other.order[columns], scores[kept] * np.float32(1e6 / affinity.size)
