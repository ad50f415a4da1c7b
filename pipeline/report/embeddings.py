"""Nearest neighbours, centroids and a 2-D layout of L2-normalised (object, channel) embeddings."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.encodings import l2_normalise

Embeddings = NDArray[np.float32]

MAX_ANCHORS = 1200
_BATCH_ROWS = 256


def nearest(
    queries: Embeddings,
    others: Embeddings,
    count: int,
    exclude: Callable[[slice], NDArray[np.bool_]] | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Exact kNN by cosine: return (query, count) indices and similarities, best first.

    `exclude` maps a slice of the queries to a (query, other) mask of pairs that get similarity −∞.
    """
    count = min(count, len(others))
    found = np.zeros((len(queries), count), np.int64)
    similarity = np.zeros(found.shape, np.float32)
    for first in range(0, len(queries), _BATCH_ROWS):
        rows = slice(first, first + _BATCH_ROWS)
        products = queries[rows] @ others.T
        if exclude:
            products[exclude(rows)] = -np.inf
        best = np.argpartition(products, -count, axis=1)[:, -count:]
        order = np.argsort(-np.take_along_axis(products, best, 1), axis=1, kind="stable")
        found[rows] = np.take_along_axis(best, order, 1)
        similarity[rows] = np.take_along_axis(products, found[rows], 1)
    return found, similarity


def centroids(
    embeddings: Embeddings, members: NDArray[np.int64], weights: NDArray[np.float32]
) -> Embeddings:
    """Return the weighted mean direction of each group. `members` numbers the groups from 0."""
    sums = np.zeros((members.max(initial=-1) + 1, embeddings.shape[1]), np.float32)
    np.add.at(sums, members, embeddings * weights[:, None])
    return l2_normalise(sums)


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
    from sklearn.manifold import TSNE

    # Without the noise, embeddings that are all the same would give NaN.
    distinct = embeddings + random.normal(0, 1e-4, embeddings.shape)
    perplexity = min(30, (len(embeddings) - 1) / 3)
    model = TSNE(perplexity=perplexity, max_iter=400, angle=0.7, random_state=0)
    return np.asarray(model.fit_transform(distinct), np.float64)
