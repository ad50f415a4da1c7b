"""Merges alike tokens, so that the late layers have fewer to compute (after Bolya et al. 2023).

Groups come from average-linkage clustering, which merges plain ground before it merges objects.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from findling.storage_schemas.schemas.encodings import l2_normalise


def group_means(values: NDArray[np.float32], groups: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return (group, channel), given (token, channel) values and each token's group."""
    shares = (1 / np.bincount(groups))[groups].astype(np.float32)
    return np.asarray(sparse.csc_array((shares, groups, np.arange(len(groups) + 1))) @ values)


def cluster_tokens(features: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Put (token, channel) features in `count` groups by their cosines. Return each one's group."""
    unit, tokens = l2_normalise(features), len(features)
    distances = np.sqrt((1 - squareform(unit @ unit.T, checks=False)).clip(0))
    joined = linkage(distances, "average")[: tokens - count, :2].astype(np.int64)
    # Not `fcluster`: it gives fewer groups where distances tie, as they do on a flat colour.
    roots = np.arange(tokens + len(joined))
    roots[joined] = tokens + np.arange(len(joined))[:, None]
    for _ in range(tokens.bit_length()):
        roots = roots[roots]
    return np.unique(roots[:tokens], return_inverse=True)[1]
