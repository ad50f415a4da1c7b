"""Stage: cluster the objects by embedding, or by the paper's K-means if a count is given."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.categories.by_embedding import (
    CategoriesByEmbedding,
    Cosine,
    read_sample,
    store_groups,
)
from findling.stages.categories.clustering import (
    Groups,
    Vectors,
    find_so_many,
    members_of,
    settle,
    sum_groups,
    ward,
)
from findling.stages.protocol import StageContext
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput

TRUSTED_SIZE = 15
"""Members that a group needs before its spread is taken as known."""
_STATS = {"signature": 1}
"""Tells another method that it cannot build on these centres."""


@dataclass(frozen=True)
class PaperCategories(CategoriesByEmbedding):
    """Group the objects; with a given count, by K-means on each image's first box."""

    version: ClassVar[int] = 2

    merge_above: Annotated[
        Cosine, Field(description="Cosine at which two centres merge; higher gives more groups.")
    ] = 0.7

    def min_sampled_score(self, ctx: StageContext) -> float:
        return np.inf if self.count else super().min_sampled_score(ctx)

    def find_centres(self, ctx: StageContext, sample: Table) -> Table:
        return ctx.once("centres", partial(self._cluster, sample))

    def _cluster(self, sample: Table) -> TaskOutput:
        embeddings, images = read_sample(sample, self.sample_objects)
        if self.count:  # as in the paper, every object gets a group
            centres = find_so_many(embeddings, self.count, fit=self.fit).centres
            return store_groups(Groups(centres, np.full(len(centres), -1, "f4")), images, _STATS)
        groups = find_groups(
            embeddings, smallest=self.smallest, merge_above=self.merge_above, fit=self.fit
        )
        return store_groups(groups, images, _STATS)


def find_groups(embeddings: Vectors, *, smallest: int, merge_above: float, fit: float) -> Groups:
    """Cut the sample too finely, merge the pieces that are alike, and drop what does not recur."""
    size = len(embeddings)
    pieces = settle(embeddings, ward(embeddings, min(int(2 * size**0.5), size // 2)), fit, 2)
    merged = _merge_alike(embeddings, pieces, merge_above)
    smallest = max(smallest, round(size**0.5 / 5))
    sums, _ = sum_groups(embeddings, settle(embeddings, merged, fit, smallest), smallest)
    return Groups(l2_normalise(sums), np.full(len(sums), fit, np.float32))


def _merge_alike(embeddings: Vectors, labels: Array, merge_above: float) -> Array:
    """Merge the two groups with the nearest centres, again and again.

    In a narrow domain, such as cells on a slide, every centre is near every other. So two large
    groups stay apart if their means are further from each other than from their own members.
    """
    members = members_of(labels, 2)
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
