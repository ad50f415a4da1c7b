"""Probabilistic Hough matching (PHM) of two images' regions, by appearance and geometry."""

import numpy as np

from findling.stages.kernels.lod_paper.hough import Floats, Geometry, scores_above, vote
from findling.storage_schemas.schemas.spec import Array

POSITION_BINS = 8000
MIN_CELL = 5
ROWS_AT_ONCE = 48


def geometry_of(boxes: Array, size: Array) -> Geometry:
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


def aspect_bands(source: Geometry, target: Geometry) -> Array:
    """Return (source box, 2): the range of target boxes whose aspect is within a factor of 2."""
    lows = np.searchsorted(target.aspects, source.aspects / 2, side="right")
    return np.column_stack([lows, np.searchsorted(target.aspects, source.aspects * 2)])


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
) -> tuple[Array, Array, Floats]:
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
