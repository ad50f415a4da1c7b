"""What the gallery makes of embeddings, which are all of unit length here."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.encodings import l2_normalise

Embeddings = NDArray[np.float32]

MAX_ANCHORS = 1200
_ROWS_AT_ONCE = 256


def nearest(
    queries: Embeddings,
    others: Embeddings,
    count: int,
    barred: Callable[[slice], NDArray[np.bool_]] | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return each query's `count` most similar others, best first, and their similarities.

    `barred` marks pairs to leave out, for a slice of the queries; their similarity is −∞.
    """
    count = min(count, len(others))
    found = np.zeros((len(queries), count), np.int64)
    similarity = np.zeros(found.shape, np.float32)
    for first in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        products = queries[rows] @ others.T
        if barred:
            products[barred(rows)] = -np.inf
        best = np.argpartition(products, -count, axis=1)[:, -count:]
        order = np.argsort(-np.take_along_axis(products, best, 1), axis=1, kind="stable")
        found[rows] = np.take_along_axis(best, order, 1)
        similarity[rows] = np.take_along_axis(products, found[rows], 1)
    return found, similarity


def centres(
    embeddings: Embeddings, members: NDArray[np.int64], weights: NDArray[np.float32]
) -> Embeddings:
    """Return the weighted mean direction of each group. `members` numbers the groups from 0."""
    sums = np.zeros((members.max(initial=-1) + 1, embeddings.shape[1]), np.float32)
    np.add.at(sums, members, embeddings * weights[:, None])
    return l2_normalise(sums)


def lay_out(embeddings: Embeddings, preferred: int) -> NDArray[np.float64]:
    """Return (x, y) in 0..1 for each, so that those that look alike lie close.

    t-SNE places anchors, drawn from the first `preferred` rows if those are enough. The rest go
    beside their nearest anchors, so the cost hardly grows with their number.
    """
    random = np.random.default_rng(0)
    if len(embeddings) < 5:
        angles = np.linspace(0, 2 * np.pi, len(embeddings), endpoint=False)
        return np.asarray(np.stack([1 + np.cos(angles), 1 + np.sin(angles)], axis=1) / 2)
    anchors = random.permutation(min(len(embeddings), max(preferred, 200)))[:MAX_ANCHORS]
    placed = _tsne(embeddings[anchors], random)
    near, _ = nearest(embeddings, embeddings[anchors], 3)
    scatter = 0.25 * np.ptp(placed) / np.sqrt(len(anchors))
    places = np.median(placed[near], axis=1) + random.normal(0, scatter, (len(embeddings), 2))
    places[anchors] = placed
    return np.asarray((places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-9))


def _tsne(embeddings: Embeddings, random: np.random.Generator) -> NDArray[np.float64]:
    from sklearn.manifold import TSNE

    # Without the noise, embeddings that are all the same would give NaN.
    distinct = embeddings + random.normal(0, 1e-4, embeddings.shape)
    perplexity = min(30, (len(embeddings) - 1) / 3)
    model = TSNE(perplexity=perplexity, max_iter=400, angle=0.7, random_state=0)
    return np.asarray(model.fit_transform(distinct), np.float64)
