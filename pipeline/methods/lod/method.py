"""The default method, as the registry knows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from findling.pipeline.method import Box, Method

if TYPE_CHECKING:
    from PIL.Image import Image

    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array


class Lod(Method):
    worker_bytes = 1.5e9
    label_score = 0.5
    presets: ClassVar = {"thorough": {"features.close_cells": 1100}}
    commands = "findling.pipeline.methods.lod.commands"

    def stages(self) -> tuple[type[Stage], ...]:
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

    def machine_settings(self) -> Mapping[str, Callable[[], object]]:
        from findling.stages.backbone.devices import gpu_workers

        return {"features.backend": lambda: "torch" if gpu_workers() else "onnx"}

    def inspection_rows(self, snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
        from findling.pipeline.methods.lod.inspection import lod_rows

        return lod_rows(snapshot, image_id, picture)

    def embed(self, snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
        from findling.pipeline.methods.lod.query import lod_query

        return lod_query(snapshot, picture, box)
