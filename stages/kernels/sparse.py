"""Kernels for a sparse matrix whose entries are grouped by pair of images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.jit import kernel

Vector = NDArray[np.float64]

_PAIRS_AHEAD = 8
_VALUES_PER_CACHE_LINE = 8


@kernel
def add_pair_products(
    images: NDArray[np.int32],
    partners: NDArray[np.int32],
    counts: NDArray[np.uint16],
    rows: NDArray[np.uint16],
    columns: NDArray[np.uint16],
    weights: NDArray[np.float32],
    starts: NDArray[np.int64],
    vector: Vector,
    vector_start: int,
    product: Vector,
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


@kernel
def take_runs(
    values: NDArray[Any], starts: NDArray[np.int64], counts: NDArray[np.int64]
) -> NDArray[Any]:
    """Return the runs `values[start : start + count]`, end to end."""
    taken, filled = np.empty(counts.sum(), values.dtype), 0
    for run in range(len(counts)):
        source, target = values[starts[run] :], taken[filled:]
        for step in range(counts[run]):
            target[step] = source[step]
        filled += counts[run]
    return taken
