"""The stages of context prediction. They run the parent package's array code as tasks."""

from findling.stages.context.steps.clusters import Clusters
from findling.stages.context.steps.duplicates import Duplicates
from findling.stages.context.steps.hog import Hog
from findling.stages.context.steps.objects import ContextCategories, ContextObjects
from findling.stages.context.steps.retrieval import Retrieval
from findling.stages.context.steps.seeds import Seeds
from findling.stages.context.steps.stuff import Stuff
from findling.stages.context.steps.verification import Verify
from findling.stages.context.steps.whitening import Whiten

STAGES = (
    Hog,
    Duplicates,
    Whiten,
    Seeds,
    Retrieval,
    Stuff,
    Verify,
    Clusters,
    ContextObjects,
    ContextCategories,
)
