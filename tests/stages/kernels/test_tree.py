import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.kernels.lod.tree import leaf_ranges, region_sums, ward_merges

grids = st.tuples(st.integers(1, 5), st.integers(2, 5), st.integers(0, 1000))


def plain_ward(tokens, columns):
    """Return the regions in the order they form, trying every touching pair each time."""

    def scatter(cells):
        own = tokens[sorted(cells)].astype(np.float64)
        return ((own - own.mean(axis=0)) ** 2).sum()

    def touch(a, b):
        return any(
            abs(i // columns - j // columns) + abs(i % columns - j % columns) == 1
            for i in a
            for j in b
        )

    regions, formed = {frozenset([cell]) for cell in range(len(tokens))}, []
    while len(regions) > 1:
        pairs = [(a, b) for a in regions for b in regions if a != b and touch(a, b)]
        a, b = min(pairs, key=lambda p: scatter(p[0] | p[1]) - scatter(p[0]) - scatter(p[1]))
        regions = regions - {a, b} | {a | b}
        formed.append(a | b)
    return formed


def tokens_of(rows, columns, seed):
    return np.random.default_rng(seed).standard_normal((rows * columns, 9), np.float32)


@given(grids)
def test_the_tree_is_wards(grid):
    tokens = tokens_of(*grid)
    order, ranges = leaf_ranges(ward_merges(tokens, grid[1]))
    formed = [frozenset(order[start:stop].tolist()) for start, stop in ranges[len(tokens) :]]
    assert formed == plain_ward(tokens, grid[1])


def test_equal_cells_still_make_one_whole_tree():
    merges = ward_merges(np.ones((12, 4), np.float32), 4)
    assert sorted(merges.ravel()) == list(range(22))


@given(grids)
def test_region_sums_match_masks(grid):
    tokens = tokens_of(*grid)
    order, ranges = leaf_ranges(ward_merges(tokens, grid[1]))
    sums = region_sums(tokens, order.astype(np.uint16), ranges.astype(np.uint16))
    plain = [tokens[order[start:stop]].sum(axis=0) for start, stop in ranges]
    np.testing.assert_allclose(sums, plain, atol=1e-4)
