"""Probabilistic Hough matching (PHM) of two images' regions, by appearance and geometry."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.lod_paper.hough import Floats, aspect_bands, strongest_matches, vote
from findling.storage_schemas.schemas.spec import Array

POSITION_BINS = 8000
MIN_CELL = 5


@dataclass(frozen=True)
class BoxGeometry:
    """The geometry of one image's boxes for the Hough kernels, sorted by aspect ratio."""

    order: Array
    sides: Array
    terms: NDArray[np.float64]
    grid: Array
    """The columns and rows of the vote grid when this image is the target."""

    @classmethod
    def of(cls, boxes: Array, size: Array) -> "BoxGeometry":
        """`boxes` are whole pixels, at least 2 a side, in an image of `size`: width, height."""
        boxes, size = boxes.astype(np.int64), size.astype(np.int64)
        sides = boxes[:, 2:] - boxes[:, :2] - 1
        order = np.argsort(sides[:, 0] / sides[:, 1], kind="stable")
        sides, centres = sides[order], (boxes[order, :2] + boxes[order, 2:] + 1) / 2
        cell = max(np.sqrt(4 * size.prod() / POSITION_BINS), MIN_CELL)
        grid = np.floor(2 * size / cell + 0.5).astype(np.int64)
        per_pixel = grid / (2 * size - 1)
        # Exact sums, so that areas whose ratio is a power of 2 fall exactly on their bin's edge.
        fraction, exponent = np.frexp(sides.prod(axis=1))
        scale = np.rint(2.5 * np.log2(fraction) * 2**40) / 2**40 + 2.5 * exponent
        terms = [(size - centres) / sides, sides * per_pixel, (centres - 1) * per_pixel, scale]
        return cls(order, sides, np.column_stack(terms).T.copy(), grid)


def match(
    one: BoxGeometry, other: BoxGeometry, affinity: Floats, transposed: Floats, limit: int
) -> tuple[Array, Array, Floats]:
    """Return the rows, columns and weights of the pair's `limit` strongest matches.

    The affinities must follow each image's `order`. The returned indices are the original ones.
    """
    bands = aspect_bands(one.sides, other.sides)
    forward = vote(affinity, one.terms, other.terms, bands, other.grid)
    backward = vote(
        transposed, other.terms, one.terms, aspect_bands(other.sides, one.sides), one.grid
    )
    places, scores = strongest_matches(
        affinity, one.terms, other.terms, bands, one.grid, other.grid, backward, forward, limit
    )
    rows, columns = np.divmod(places, len(other.order))
    return one.order[rows], other.order[columns], scores * np.float32(1e6 / affinity.size)
