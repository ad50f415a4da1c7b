"""The stages of each method, in order.

Every method begins with the catalog, reads its images in its second stage, and has the stages
"objects" and "categories", whose last rounds are the one table of results.
"""

from dataclasses import dataclass

from findling.stages.catalog import Catalog
from findling.stages.context import steps
from findling.stages.lod.categories import Categories
from findling.stages.lod.descriptors import Descriptors
from findling.stages.lod.features import Features
from findling.stages.lod.foreground import Foreground
from findling.stages.lod.matching import Matching
from findling.stages.lod.neighbours import Neighbours
from findling.stages.lod.objects import Objects
from findling.stages.lod.orientation import Orientation
from findling.stages.lod.proposals import Proposals
from findling.stages.lod.ranking import Ranking
from findling.stages.protocol import Stage


@dataclass(frozen=True)
class Recipe:
    stages: tuple[type[Stage], ...]
    worker_bytes: float
    """Memory to allow for each worker."""
    label_score: float
    """Objects that score at least this are exported and shown by default."""
    sequels: tuple[type[Stage], ...] = ()
    """Stages that other commands add to a finished store."""


RECIPES = {
    "lod": Recipe(
        (
            Catalog,
            Features,
            Proposals,
            Orientation,
            Descriptors,
            Neighbours,
            Matching,
            Ranking,
            Foreground,
            Objects,
            Categories,
        ),
        worker_bytes=1.5e9,
        label_score=0.3,
    ),
    "context": Recipe(
        (Catalog, *steps.STAGES), worker_bytes=2e9, label_score=0.33, sequels=(steps.Transfer,)
    ),
}
