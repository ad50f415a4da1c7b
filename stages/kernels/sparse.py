"""The graph as pair blocks: a few small-index entries for each pair of images."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel


@kernel
def pair_block_product(
    first_nodes: NDArray[np.int64],
    counts: NDArray[np.uint16],
    rows: NDArray[np.uint8 | np.uint16],
    columns: NDArray[np.uint8 | np.uint16],
    weights: NDArray[np.uint16 | np.float32],
    vector: NDArray[np.float64],
    nodes: int,
) -> NDArray[np.float64]:
    """Multiply a row block of `nodes` rows by a vector.

    Pair p has `counts[p]` entries, whose rows count from `first_nodes[0, p]` and whose columns
    count from `first_nodes[1, p]`.
    """
    product = np.zeros(nodes)
    entry = np.uint64(0)  # unsigned indices spare numba's check for negative ones
    for pair in range(len(counts)):
        first_row, first_column = np.uint64(first_nodes[0, pair]), np.uint64(first_nodes[1, pair])
        for _ in range(counts[pair]):
            product[first_row + rows[entry]] += (
                weights[entry] * vector[first_column + columns[entry]]
            )
            entry += np.uint64(1)
    return product
