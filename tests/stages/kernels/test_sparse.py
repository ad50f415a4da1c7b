import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.graph.row_blocks import Pairs
from findling.stages.kernels import graph
from findling.storage_schemas.schemas.spec import offsets

SEEDS = st.integers(0, 10_000)


@given(SEEDS, st.integers(0, 30))
def test_the_product_matches_a_dense_one(seed, pairs):
    random = np.random.default_rng(seed)
    nodes = random.integers(1, 257, 9)
    starts = offsets(nodes)
    images, partners = random.integers([[2], [4]], [[5], [9]], (2, pairs), np.int32)
    counts = random.integers(0, 6, pairs).astype(np.uint16)
    owners = np.repeat([images, partners], counts, axis=1)
    rows, columns = random.integers(0, nodes[owners]).astype(np.uint16)
    weights = random.integers(0, 65536, len(rows)).astype(np.float32)
    vector, dense = random.random(starts[-1]), np.zeros((starts[-1],) * 2)
    np.add.at(dense, tuple(starts[owners] + [rows, columns]), weights)

    product = np.zeros(starts[5] - starts[2])
    entries = graph.add_pair_products(
        *(images, partners, counts, rows, columns, weights, starts),
        *(vector[starts[4] :], starts[4], product, starts[2]),
    )
    assert entries == len(weights)
    np.testing.assert_allclose(product, dense[starts[2] : starts[5]] @ vector, rtol=1e-12)


@given(st.lists(st.integers(0, 4)))
def test_pairs_are_taken_with_their_entries_in_the_order_given(order):
    counts, entries = np.uint16([2, 0, 3, 1, 4]), np.arange(10)
    taken = Pairs(np.arange(5), np.arange(5), counts, *[entries] * 3).take(np.array(order, int))
    runs = np.split(entries, offsets(counts)[1:-1])
    assert taken.weights.tolist() == [entry for pair in order for entry in runs[pair]]
