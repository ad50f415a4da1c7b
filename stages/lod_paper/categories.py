"""Stage: cluster the objects by embedding, or by the paper's K-means if a count is given."""

from dataclasses import dataclass

import numpy as np

from findling.stages.categories import by_embedding as categories
from findling.stages.categories.clustering import Groups, Vectors
from findling.stages.protocol import StageContext


@dataclass(frozen=True)
class PaperCategories(categories.Categories):
    """Group the objects; with a given count, by K-means on each image's first box."""

    def min_sampled_score(self, ctx: StageContext) -> float:
        return np.inf if self.count else super().min_sampled_score(ctx)

    def find(self, embeddings: Vectors) -> Groups:
        groups = super().find(embeddings)
        return Groups(groups.centres, np.full_like(groups.reach, -1)) if self.count else groups
