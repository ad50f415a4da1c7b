"""Finds groups among embeddings of unit length, with or without being told how many."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array

Vectors = NDArray[np.float32]

PASSES = 5
TRUSTED_SIZE = 15
"""Members that a group needs before its spread is taken as known."""
LOOSE_REACH = 0.7
"""A group that was asked for may be loose. It reaches to this share of its mean cosine."""


@dataclass(frozen=True)
class Groups:
    centres: Vectors
    """Largest group first."""
    reach: Vectors
    """The least cosine between a member and the centre."""

    def assign(self, embeddings: Array) -> Array:
        """Return the nearest group of each embedding, or -1 if it is out of that group's reach."""
        if not len(self.centres):
            return np.full(len(embeddings), -1)
        # In float64, so that an object's group does not turn on which others come with it.
        cosines = l2_normalise(embeddings).astype(np.float64) @ self.centres.T
        nearest = cosines.argmax(axis=1)
        return np.where(cosines.max(axis=1) >= self.reach[nearest], nearest, -1)


def find_groups(embeddings: Vectors, *, smallest: int, merge_above: float, fit: float) -> Groups:
    """Cut the sample too finely, merge the pieces that are alike, and drop what does not recur."""
    size = len(embeddings)
    pieces = _settle(embeddings, _ward(embeddings, min(int(2 * size**0.5), size // 2)), fit, 2)
    merged = _merge_alike(embeddings, pieces, merge_above)
    smallest = max(smallest, round(size**0.5 / 5))
    sums, _ = _sums(embeddings, _settle(embeddings, merged, fit, smallest), smallest)
    return Groups(l2_normalise(sums), np.full(len(sums), fit, np.float32))


def find_so_many(embeddings: Vectors, count: int, *, fit: float) -> Groups:
    """Return `count` groups, or one for each distinct embedding if those are fewer."""
    sums, sizes = _sums(embeddings, _ward(embeddings, count))
    for _ in range(PASSES if len(sums) else 0):
        sums, sizes = _sums(embeddings, (embeddings @ l2_normalise(sums).T).argmax(axis=1))
    reach = np.minimum(fit, LOOSE_REACH * np.linalg.norm(sums, axis=1) / sizes)
    return Groups(l2_normalise(sums), reach.astype(np.float32))


def _ward(embeddings: Vectors, count: int) -> Array:
    if len(embeddings) <= max(count, 1):
        return np.arange(len(embeddings))
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    cosines = squareform(embeddings @ embeddings.T, checks=False)
    tree = linkage(np.sqrt(np.maximum(2 - 2 * cosines, 0), dtype=np.float64), "ward")
    return np.asarray(fcluster(tree, count, "maxclust") - 1)


def _members(labels: Array, smallest: int) -> NDArray[np.bool_]:
    """(group, object), largest group first, without those that are too small."""
    groups, sizes = np.unique(labels[labels >= 0], return_counts=True)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= smallest)]
    return np.asarray(labels == groups[order, None])


def _sums(embeddings: Vectors, labels: Array, smallest: int = 1) -> tuple[Vectors, Array]:
    members = _members(labels, smallest)
    return members.astype(np.float32) @ embeddings, members.sum(axis=1)


def _settle(embeddings: Vectors, labels: Array, fit: float, smallest: int) -> Array:
    """Passes of k-means in which a member is compared with the centre of the others.

    Any two objects lie near their own mean, so an object must not vouch for itself.
    """
    for _ in range(PASSES):
        members = _members(labels, smallest)
        if not len(members):
            return np.full(len(labels), -1)
        sums = members.astype(np.float32) @ embeddings
        dots, squares = sums @ embeddings.T, np.square(sums).sum(axis=1, keepdims=True)
        squares = squares - members * (2 * dots - 1)
        cosines = (dots - members) / np.sqrt(np.maximum(squares, 1e-6))
        labels = np.where(cosines.max(axis=0) >= fit, cosines.argmax(axis=0), -1)
    return labels


def _merge_alike(embeddings: Vectors, labels: Array, merge_above: float) -> Array:
    """Merge the two groups with the nearest centres, again and again.

    In a narrow domain, such as cells on a slide, every centre is near every other. So two large
    groups stay apart if their means are further from each other than from their own members.
    """
    members = _members(labels, 2)
    sums, sizes = members.astype(np.float64) @ embeddings, members.sum(axis=1)
    labels = np.arange(1, len(members) + 1) @ members - 1
    for last in range(len(sums) - 1, 0, -1):
        products = sums @ sums.T / np.outer(sizes, sizes)
        squares = products.diagonal()
        # Both without the bias that small groups have.
        spreads = (1 - squares) * sizes / (sizes - 1)
        true_squares = squares - spreads / sizes
        gaps = true_squares[:, None] + true_squares - 2 * products
        is_apart = gaps > np.maximum((spreads[:, None] + spreads) / 2, 1e-3)
        is_apart &= np.minimum.outer(sizes, sizes) >= TRUSTED_SIZE
        cosines = np.triu(np.where(is_apart, 0, products / np.sqrt(np.outer(squares, squares))), 1)
        if cosines.max() < merge_above:
            break
        first, second = divmod(int(cosines.argmax()), last + 1)
        sums[first] += sums[second]
        sizes[first] += sizes[second]
        sums, sizes = np.delete(sums, second, axis=0), np.delete(sizes, second)
        labels = np.where(labels == second, first, labels - (labels > second))
    return np.asarray(labels)
