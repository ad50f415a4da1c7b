"""The region tree of an image: Ward's merging of neighbouring cells."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel, summing_kernel


@summing_kernel
def _ward_cost(means: NDArray[np.float32], sizes: NDArray[np.int32], a: int, b: int) -> float:
    distance = np.float32(0)
    for channel in range(means.shape[1]):
        difference = means[a, channel] - means[b, channel]
        distance += difference * difference
    return float(distance * sizes[a] * sizes[b] / (sizes[a] + sizes[b]))


@kernel
def ward_merges(tokens: NDArray[np.float32], columns: int) -> NDArray[np.int32]:
    """Merge 4-adjacent regions, always the pair that adds least variance, until one is left.

    `tokens` is (cell, channel), row by row. Nodes 0..n-1 are the cells, and row i of the result
    holds the two children of node n + i. Ties go to the edge that comes first in the grid.
    """
    cells, channels = tokens.shape
    means = np.empty((2 * cells - 1, channels), np.float32)
    means[:cells] = tokens
    sizes = np.ones(2 * cells - 1, np.int32)
    left, right = np.empty(2 * cells, np.int32), np.empty(2 * cells, np.int32)
    costs = np.empty(2 * cells)
    edges = 0
    for cell in range(cells):
        for other in (cell + 1 if (cell + 1) % columns else cells, cell + columns):
            if other < cells:
                left[edges], right[edges] = cell, other
                costs[edges] = _ward_cost(means, sizes, cell, other)
                edges += 1

    merges = np.empty((cells - 1, 2), np.int32)
    joined_to = np.full(2 * cells - 1, -1, np.int32)
    for node in range(cells, 2 * cells - 1):
        cheapest = np.argmin(costs[:edges])
        a, b = left[cheapest], right[cheapest]
        merges[node - cells, 0], merges[node - cells, 1] = a, b
        sizes[node] = sizes[a] + sizes[b]
        share = np.float32(sizes[b] / sizes[node])
        for channel in range(channels):
            means[node, channel] = means[a, channel] + share * (
                means[b, channel] - means[a, channel]
            )
        kept = 0
        for edge in range(edges):
            one, other, cost = left[edge], right[edge], costs[edge]
            one_merged, other_merged = (one == a) | (one == b), (other == a) | (other == b)
            if one_merged or other_merged:
                one = other if one_merged else one
                if (one_merged and other_merged) or joined_to[one] == node:
                    continue
                joined_to[one] = node
                other, cost = node, _ward_cost(means, sizes, one, node)
            left[kept], right[kept], costs[kept] = one, other, cost
            kept += 1
        edges = kept
    return merges


@kernel
def leaf_ranges(merges: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Order the cells so that every node is a run of them.

    Returns that order, and each node's (start, stop) in it.
    """
    cells = len(merges) + 1
    sizes = np.ones(2 * cells - 1, np.int32)
    for merge in range(cells - 1):
        sizes[cells + merge] = sizes[merges[merge, 0]] + sizes[merges[merge, 1]]
    ranges = np.zeros((2 * cells - 1, 2), np.int32)
    for merge in range(cells - 2, -1, -1):
        first, second = merges[merge, 0], merges[merge, 1]
        ranges[first, 0] = ranges[cells + merge, 0]
        ranges[second, 0] = ranges[first, 0] + sizes[first]
    order = np.empty(cells, np.int32)
    for node in range(2 * cells - 1):
        ranges[node, 1] = ranges[node, 0] + sizes[node]
        if node < cells:
            order[ranges[node, 0]] = node
    return order, ranges


@kernel
def region_sums(
    values: NDArray[np.float32], order: NDArray[np.uint16], ranges: NDArray[np.uint16]
) -> NDArray[np.float32]:
    """Sum `values`, which is (cell, channel), over each region of a tree."""
    cells, channels = values.shape
    running = np.zeros((cells + 1, channels), np.float32)
    for position in range(cells):
        for channel in range(channels):
            running[position + 1, channel] = (
                running[position, channel] + values[order[position], channel]
            )
    sums = np.empty((len(ranges), channels), np.float32)
    for region in range(len(ranges)):
        start, stop = ranges[region, 0], ranges[region, 1]
        for channel in range(channels):
            sums[region, channel] = running[stop, channel] - running[start, channel]
    return sums
