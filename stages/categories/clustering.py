"""The steps of clustering embeddings of unit length that the methods share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array, Floats

Vectors = Floats
Costs = Callable[[Array, Array, Array], Array]
"""Of merging each pair of groups, from their means' dot products, their spreads and their sizes."""

PASSES = 5
LOOSE_REACH = 0.7
"""A group that was asked for may be loose. It reaches to this share of its mean cosine."""


@dataclass(frozen=True)
class Groups:
    centres: Vectors
    """Largest group first."""
    reach: Vectors
    """The least cosine between a member and the centre."""

    @classmethod
    def within(cls, centres: Vectors, reach: float) -> "Groups":
        return cls(centres, np.full(len(centres), reach, np.float32))

    def assign(self, embeddings: Array) -> Array:
        """Return the nearest group of each embedding, or -1 if it is out of that group's reach."""
        if not len(self.centres):
            return np.full(len(embeddings), -1)
        # In float64, so that an object's group does not turn on which others come with it.
        cosines = l2_normalise(embeddings).astype(np.float64) @ self.centres.T
        nearest = cosines.argmax(axis=1)
        return np.where(cosines.max(axis=1) >= self.reach[nearest], nearest, -1)


def find_so_many(embeddings: Vectors, count: int, *, fit: float) -> Groups:
    """Return `count` groups, or one for each distinct embedding if those are fewer."""
    sums, sizes = sum_groups(embeddings, ward(embeddings, count))
    for _ in range(PASSES if len(sums) else 0):
        sums, sizes = sum_groups(embeddings, (embeddings @ l2_normalise(sums).T).argmax(axis=1))
    reach = np.minimum(fit, LOOSE_REACH * np.linalg.norm(sums, axis=1) / sizes)
    return Groups(l2_normalise(sums), reach.astype(np.float32))


def ward(embeddings: Vectors, count: int) -> Array:
    if len(embeddings) <= max(count, 1):
        return np.arange(len(embeddings))
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    cosines = squareform(embeddings @ embeddings.T, checks=False)
    tree = linkage(np.sqrt(np.maximum(2 - 2 * cosines, 0), dtype=np.float64), "ward")
    return np.asarray(fcluster(tree, count, "maxclust") - 1)


def members_of(labels: Array, smallest: int) -> NDArray[np.bool_]:
    """(group, object), largest group first, without those that are too small."""
    groups, sizes = np.unique(labels[labels >= 0], return_counts=True)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= smallest)]
    return np.asarray(labels == groups[order, None])


def sum_groups(embeddings: Vectors, labels: Array, smallest: int = 1) -> tuple[Vectors, Array]:
    members = members_of(labels, smallest)
    return members.astype(np.float32) @ embeddings, members.sum(axis=1)


def settle(embeddings: Vectors, labels: Array, fit: float, smallest: int) -> Array:
    """Passes of k-means in which a member is compared with the centre of the others.

    Any two objects lie near their own mean, so an object must not vouch for itself.
    """
    for _ in range(PASSES):
        members = members_of(labels, smallest)
        if not len(members):
            return np.full(len(labels), -1)
        sums = members.astype(np.float32) @ embeddings
        dots, squares = sums @ embeddings.T, np.square(sums).sum(axis=1, keepdims=True)
        squares = squares - members * (2 * dots - 1)
        cosines = (dots - members) / np.sqrt(np.maximum(squares, 1e-6))
        labels = np.where(cosines.max(axis=0) >= fit, cosines.argmax(axis=0), -1)
    return labels


def find_centres(
    embeddings: Vectors, pieces: int, costs: Costs, fit: float, smallest: int
) -> Vectors:
    """Return (group, channel), largest first. Ward's method cuts the sample too finely, and the
    cheapest pairs merge until every cost is infinite. Members further than `fit` then leave.
    """
    pieces = min(pieces, int(2 * len(embeddings) ** 0.5))
    members = members_of(settle(embeddings, ward(embeddings, pieces), fit, 2), 2)
    sums, sizes = members.astype(np.float64) @ embeddings, members.sum(axis=1, dtype=np.float64)
    labels = np.arange(1, len(members) + 1) @ members - 1
    while len(sums) > 1:
        products = sums @ sums.T / np.outer(sizes, sizes)
        pairs = costs(products, (1 - products.diagonal()) * sizes / (sizes - 1), sizes)
        np.fill_diagonal(pairs, np.inf)
        if np.isinf(pairs).all():
            break
        first, second = sorted(divmod(int(pairs.argmin()), len(sums)))
        sums[first] += sums[second]
        sizes[first] += sizes[second]
        sums, sizes = np.delete(sums, second, axis=0), np.delete(sizes, second)
        labels = np.where(labels == second, first, labels - (labels > second))
    settled = settle(embeddings, labels, fit, smallest)
    return l2_normalise(sum_groups(embeddings, settled, smallest)[0])
