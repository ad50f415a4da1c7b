"""Stage: cluster the objects by embedding, or by the paper's K-means if a count is given."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.categories.by_embedding import CategoriesByEmbedding, Cosine
from findling.stages.categories.clustering import Groups, Vectors, find_centres, find_so_many
from findling.stages.protocol import Array, StageContext, Table, TaskOutput

TRUSTED_SIZE = 15
"""Members that a group needs before its spread is taken as known."""
_STATS = {"signature": 1}
"""Tells another method that it cannot build on these centres."""


class PaperCategories(CategoriesByEmbedding):
    """Group the objects; with a given count, by K-means on each image's first box."""

    version = 2
    inputs = ("features", "objects")

    merge_above: Annotated[
        Cosine, Field(description="Cosine at which two centres merge; higher gives more groups.")
    ] = 0.7

    def min_sampled_score(self, ctx: StageContext) -> float:
        return np.inf if self.count else super().min_sampled_score(ctx)

    def find_centres(self, ctx: StageContext, sample: Table) -> Table:
        return ctx.once("centres", partial(self._cluster, sample))

    def _cluster(self, sample: Table) -> TaskOutput:
        embeddings, images = self.read_sample(sample)
        if self.count:  # as in the paper, every object gets a group
            centres = find_so_many(embeddings, self.count, fit=self.fit).centres
            return self.store_groups(Groups.within(centres, -1), images, _STATS)
        groups = find_groups(
            embeddings, smallest=self.smallest, merge_above=self.merge_above, fit=self.fit
        )
        return self.store_groups(groups, images, _STATS)


def find_groups(embeddings: Vectors, *, smallest: int, merge_above: float, fit: float) -> Groups:
    """Cut the sample too finely, merge the pieces that are alike, and drop what does not recur."""
    smallest, costs = max(smallest, round(len(embeddings) ** 0.5 / 5)), partial(_costs, merge_above)
    return Groups.within(find_centres(embeddings, len(embeddings) // 2, costs, fit, smallest), fit)


def _costs(merge_above: float, products: Array, spreads: Array, sizes: Array) -> Array:
    """The two groups with the nearest centres merge first.

    In a narrow domain, such as cells on a slide, every centre is near every other. So two large
    groups stay apart if their means are further from each other than from their own members.
    """
    squares = products.diagonal()
    true_squares = squares - spreads / sizes  # without the bias that small groups have
    gaps = true_squares[:, None] + true_squares - 2 * products
    is_apart = gaps > np.maximum((spreads[:, None] + spreads) / 2, 1e-3)
    is_apart &= np.minimum.outer(sizes, sizes) >= TRUSTED_SIZE
    cosines = products / np.sqrt(np.outer(squares, squares))
    return np.where(is_apart | (cosines < merge_above), np.inf, -cosines)
