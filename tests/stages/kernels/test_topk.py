import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.kernels.graph import merge_best

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 12), st.integers(1, 9))
def test_merging_blocks_equals_one_sort(seed, count, block):
    random = np.random.default_rng(seed)
    scores = random.choice([-np.inf, -1, 0, 1, 2], (4, 10)).astype(np.float32)
    ties = random.permutation(10).astype(np.uint64)
    best = np.full((4, count), -np.inf, np.float32)
    ids, best_ties = np.full((4, count), -1, np.int32), np.zeros((4, count), np.uint64)
    for start in range(0, 10, block):
        part = np.arange(10, dtype=np.int32)[start : start + block]
        merge_best(scores[:, part].copy(), part, ties[part], best, ids, best_ties)
    for row, found in zip(scores, ids, strict=True):
        plain = [i for i in np.lexsort((ties, -row)) if row[i] > -np.inf][:count]
        assert found.tolist() == plain + [-1] * (count - len(plain))
