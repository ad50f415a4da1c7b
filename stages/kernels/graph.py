"""Kernels for the graph: top-k neighbours, and a sparse matrix grouped by pair of images."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.jit import Doubles, Floats, Integers, kernel

_PAIRS_AHEAD = 8
_VALUES_PER_CACHE_LINE = 8


@kernel
def merge_best(
    scores: Floats,
    ids: NDArray[np.int32],
    ties: NDArray[np.uint64],
    best_scores: Floats,
    best_ids: NDArray[np.int32],
    best_ties: NDArray[np.uint64],
) -> None:
    """Merge (query, candidate) scores into each query's sorted best, in place.

    Equal scores go to the lower of `ties`. A score of −∞ never enters.
    """
    last = best_scores.shape[1] - 1
    for query in range(len(scores)):
        kept, kept_ids, kept_ties = best_scores[query], best_ids[query], best_ties[query]
        for candidate in range(len(ids)):
            score, tie = scores[query, candidate], ties[candidate]
            if score < kept[last] or score == -np.inf:
                continue
            place = last + 1
            while place and (
                score > kept[place - 1] or (score == kept[place - 1] and tie < kept_ties[place - 1])
            ):
                place -= 1
                if place < last:
                    kept[place + 1], kept_ids[place + 1] = kept[place], kept_ids[place]
                    kept_ties[place + 1] = kept_ties[place]
            if place <= last:
                kept[place], kept_ids[place], kept_ties[place] = score, ids[candidate], tie


@kernel
def add_pair_products(
    images: NDArray[np.int32],
    partners: NDArray[np.int32],
    counts: NDArray[np.uint16],
    rows: NDArray[np.uint16],
    columns: NDArray[np.uint16],
    weights: Floats,
    starts: Integers,
    vector: Doubles,
    vector_start: int,
    product: Doubles,
    product_start: int,
) -> int:
    """Add the pairs' product with a vector to `product`, and return how many entries they have.

    Pair p has `counts[p]` entries, whose rows count from node `starts[images[p]]` and whose
    columns from `starts[partners[p]]`. `vector` and `product` are runs of nodes that cover them.
    """
    entry = np.uint64(0)  # unsigned indices spare numba's check for negative ones
    for pair in range(len(counts)):
        # Partners are scattered over a vector far larger than the cache.
        simd.prefetch(starts, partners[min(pair + 2 * _PAIRS_AHEAD, len(counts) - 1)])
        ahead = min(pair + _PAIRS_AHEAD, len(counts) - 1)
        image, partner = np.uint32(images[ahead]), np.uint32(partners[ahead])
        for node in range(starts[partner], starts[partner + 1], _VALUES_PER_CACHE_LINE):
            simd.prefetch(vector, node - vector_start)
        simd.prefetch(vector, starts[partner + 1] - 1 - vector_start)  # runs begin within a line
        for node in range(starts[image], starts[image + 1], _VALUES_PER_CACHE_LINE):
            simd.prefetch(product, node - product_start)
        first_row = np.uint64(starts[np.uint32(images[pair])] - product_start)
        first_column = np.uint64(starts[np.uint32(partners[pair])] - vector_start)
        for _ in range(counts[pair]):
            product[first_row + rows[entry]] += (
                weights[entry] * vector[first_column + columns[entry]]
            )
            entry += np.uint64(1)
    return int(entry)
