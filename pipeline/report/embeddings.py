"""Nearest neighbours and a 2-D layout of L2-normalised (object, channel) embeddings."""

import numpy as np
from numpy.typing import NDArray

Embeddings = NDArray[np.float32]

MAX_ANCHORS = 800
_NEIGHBOURS = 15
_BATCH_ROWS = 256


def nearest(
    queries: Embeddings, others: Embeddings, count: int, *groups: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Exact kNN by cosine: return (query, count) indices and similarities, in no order.

    With `groups` for the queries and for the others, pairs within a group get similarity −∞.
    """
    count = min(count, len(others))
    found = np.zeros((len(queries), count), np.int64)
    similarity = np.zeros(found.shape, np.float32)
    for first in range(0, len(queries), _BATCH_ROWS):
        rows = slice(first, first + _BATCH_ROWS)
        products = queries[rows] @ others.T
        if groups:
            products[groups[0][rows, None] == groups[1]] = -np.inf
        found[rows] = np.argpartition(products, -count, axis=1)[:, -count:]
        similarity[rows] = np.take_along_axis(products, found[rows], 1)
    return found, similarity


def tsne_layout(embeddings: Embeddings, preferred: int) -> NDArray[np.float64]:
    """Return (object, 2) positions from 0 to 1, in which similar objects lie close together.

    t-SNE (van der Maaten and Hinton, 2008) runs on a sample of anchors, taken from the first
    `preferred` rows if those are enough. Every other object goes beside its nearest anchors.
    """
    random = np.random.default_rng(0)
    if len(embeddings) < 5:
        angles = np.linspace(0, 2 * np.pi, len(embeddings), endpoint=False)
        return np.asarray(np.stack([1 + np.cos(angles), 1 + np.sin(angles)], axis=1) / 2)
    anchors = random.permutation(min(len(embeddings), max(preferred, 200)))[:MAX_ANCHORS]
    anchor_xy = _tsne(embeddings[anchors], random)
    near, _ = nearest(embeddings, embeddings[anchors], 3)
    scatter = 0.25 * np.ptp(anchor_xy) / np.sqrt(len(anchors))
    xy = np.median(anchor_xy[near], axis=1) + random.normal(0, scatter, (len(embeddings), 2))
    xy[anchors] = anchor_xy
    return np.asarray((xy - xy.min(axis=0)) / np.maximum(np.ptp(xy, axis=0), 1e-9))


def _tsne(embeddings: Embeddings, random: np.random.Generator) -> NDArray[np.float64]:
    """Exact t-SNE with equal affinities to the nearest neighbours; scikit-learn's is far slower."""
    count, own = len(embeddings), np.arange(len(embeddings))
    near, _ = nearest(embeddings, embeddings, min(_NEIGHBOURS, 1 + count // 8), own, own)
    pairs = np.stack([own.repeat(near.shape[1]), near.ravel()])
    xy, velocity = random.normal(0, 1e-2, (count, 2)), np.zeros((count, 2))
    kernel, ones = np.empty((count, count), np.float32), np.ones(count)
    for exaggeration in [8] * 50 + [1] * 150:
        # 1 + the squared distances, as one product into a buffer that is reused.
        squares = (xy**2).sum(axis=1)
        left, right = np.c_[xy, squares + 1, ones], np.c_[-2 * xy, ones, squares]
        np.matmul(left.astype(np.float32), right.T.astype(np.float32), out=kernel)
        total = np.reciprocal(kernel, out=kernel).sum() - count + 1e-3
        pull = kernel[*pairs][:, None] * (xy[pairs[1]] - xy[pairs[0]]) / (2 * near.size)
        attraction = np.array([np.bincount(pairs.ravel(), np.r_[each, -each]) for each in pull.T]).T
        sums = np.square(kernel, out=kernel) @ np.c_[xy, ones].astype(np.float32)
        repulsion = (sums[:, 2:] * xy - sums[:, :2]) / total
        velocity = 0.8 * velocity + count / 2 * (attraction + repulsion / exaggeration)
        xy += velocity
    return xy
