"""What sets each method apart: its stages, in order, and what it adds to pictures and scores.

Every method begins with the catalog, reads its images in its second stage, and has the stages
"objects" and "categories", whose last rounds are the one table of results.

A method's modules are imported only when they are used, so that a command pays for no other's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from PIL.Image import Image

    from findling.pipeline.inspection.sheet import Row
    from findling.pipeline.methods.context.purity_coverage import PurityCoverage
    from findling.pipeline.search.query import Box
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array


@dataclass(frozen=True)
class Recipe:
    load: Callable[[], tuple[type[Stage], ...]]
    """Returns the stages, and then the sequels."""
    worker_bytes: float
    """Memory to allow for each worker."""
    label_score: float
    """Objects that score at least this are exported and shown by default."""
    presets: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """Settings under one name, beside "default"."""
    machine_settings: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    """Settings that this machine chooses for a new store, which then keeps them."""
    sequel_names: tuple[str, ...] = ()
    """Stages that other commands add to a finished store."""
    rows: Callable[[Snapshot, int, Image], Iterable[Row]] = lambda *_: ()
    """What `inspect --image` shows of an image, given its id and its picture."""
    figures: Callable[[Snapshot], Iterable[tuple[str, Image]]] = lambda _: ()
    """Titled pictures for the report."""
    curves: (
        Callable[[Snapshot, Sequence[Path], Sequence[str], int, bool], PurityCoverage] | None
    ) = None
    """Further scores for `evaluate`, given truth, classes, clusters and whether crowds count."""
    query: Callable[[Snapshot, Image, Box | None], Array] | None = None
    """For `search`: embeddings of a box in an upright picture, or else of its best object.

    Several rows are forms of one thing, and none means that nothing is there.
    """

    @property
    def stages(self) -> tuple[type[Stage], ...]:
        return tuple(stage for stage in self.load() if stage.name not in self.sequel_names)


def _lod_stages() -> tuple[type[Stage], ...]:
    from findling.stages.categories.by_embedding import Categories
    from findling.stages.graph.neighbours import Neighbours
    from findling.stages.graph.ranking import Ranking
    from findling.stages.ingest.catalog import Catalog
    from findling.stages.lod.descriptors import Descriptors
    from findling.stages.lod.features import Features
    from findling.stages.lod.foreground import Foreground
    from findling.stages.lod.matching import Matching
    from findling.stages.lod.objects import Objects
    from findling.stages.lod.orientation import Orientation
    from findling.stages.lod.proposals import Proposals

    return (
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
    )


def _lod_backend() -> str:
    from findling.stages.backbone.devices import gpu_workers

    return "torch" if gpu_workers() else "onnx"


def _lod_rows(snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
    from findling.pipeline.methods.lod.inspection import lod_rows

    return lod_rows(snapshot, image_id, picture)


def _lod_query(snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
    from findling.pipeline.methods.lod.query import lod_query

    return lod_query(snapshot, picture, box)


def _paper_stages() -> tuple[type[Stage], ...]:
    from findling.stages.ingest.catalog import Catalog
    from findling.stages.lod_paper.categories import Categories
    from findling.stages.lod_paper.descriptors import Descriptors
    from findling.stages.lod_paper.features import Features
    from findling.stages.lod_paper.matching import Matching
    from findling.stages.lod_paper.neighbours import Neighbours
    from findling.stages.lod_paper.objects import Objects
    from findling.stages.lod_paper.ranking import Ranking
    from findling.stages.lod_paper.supplied_boxes import Proposals

    return (
        Catalog,
        Features,
        Proposals,
        Descriptors,
        Neighbours,
        Matching,
        Ranking,
        Objects,
        Categories,
    )


def _paper_rows(snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
    from findling.pipeline.methods.lod_paper.inspection import paper_rows

    return paper_rows(snapshot, image_id, picture)


def _paper_query(snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
    from findling.pipeline.methods.lod_paper.query import paper_query

    return paper_query(snapshot, picture, box)


def _context_stages() -> tuple[type[Stage], ...]:
    from findling.stages.context import steps
    from findling.stages.ingest.catalog import Catalog

    return (Catalog, *steps.STAGES, steps.Transfer)


def _context_rows(snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
    from findling.pipeline.methods.context.inspection import context_rows

    return context_rows(snapshot, image_id, picture)


def _context_query(snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
    from findling.pipeline.methods.context.query import context_query

    return context_query(snapshot, picture, box)


def _context_figures(snapshot: Snapshot) -> Iterable[tuple[str, Image]]:
    from findling.pipeline.methods.context.inspection import context_figures

    return context_figures(snapshot)


def _context_curves(
    snapshot: Snapshot, truth: Sequence[Path], classes: Sequence[str], clusters: int, crowds: bool
) -> PurityCoverage:
    from findling.pipeline.methods.context.purity_coverage import purity_coverage

    return purity_coverage(snapshot, truth, classes, clusters, count_crowds=crowds)


RECIPES = {
    "lod": Recipe(
        _lod_stages,
        worker_bytes=1.5e9,
        label_score=0.5,
        presets={"thorough": {"features.close_cells": 1100}},
        machine_settings={"features.backend": _lod_backend},
        rows=_lod_rows,
        query=_lod_query,
    ),
    "lod-paper": Recipe(
        _paper_stages, worker_bytes=3e9, label_score=0.3, rows=_paper_rows, query=_paper_query
    ),
    "context": Recipe(
        _context_stages,
        worker_bytes=2e9,
        label_score=0.33,
        sequel_names=("transfer",),
        rows=_context_rows,
        figures=_context_figures,
        curves=_context_curves,
        query=_context_query,
    ),
}
