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
from findling.stages.categories.clustering import Groups, find_so_many
from findling.stages.lod_paper.clustering import find_groups
from findling.stages.protocol import StageContext
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput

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
