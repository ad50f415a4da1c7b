import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.kernels.sparse import pair_block_product


@given(st.integers(0, 10_000), st.integers(0, 20))
def test_the_product_matches_a_dense_one(seed, pairs):
    random = np.random.default_rng(seed)
    first_nodes = random.integers(0, [[100], [400]], (2, pairs))
    counts = random.integers(0, 6, pairs).astype(np.uint16)
    rows, columns = random.integers(0, 256, (2, int(counts.sum()))).astype(np.uint8)
    weights = random.integers(0, 65536, len(rows)).astype(np.uint16)
    vector, dense = random.random(656), np.zeros((356, 656))
    places = np.repeat(first_nodes, counts, axis=1) + np.stack([rows, columns])
    np.add.at(dense, tuple(places), weights)
    product = pair_block_product(first_nodes, counts, rows, columns, weights, vector, 356)
    np.testing.assert_allclose(product, dense @ vector, rtol=1e-12)
