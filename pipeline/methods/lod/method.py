"""The default method, as the registry knows it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, ClassVar

from findling.pipeline.method import Method, lazy

if TYPE_CHECKING:
    from xarray import Dataset

    from findling.stages.protocol import Stage

_LASTING_SETTINGS = (
    *("run.", "catalog.", "neighbours.", "matching.block_images"),
    *(f"features.{name}" for name in ("model", "backend", "precision", "cells", "close", "head")),
    *(f"categories.{name}" for name in ("count", "smallest", "sample_objects", "seed")),
)


class Lod(Method):
    worker_bytes = 1.5e9
    label_score = 0.5
    presets: ClassVar = {"thorough": {"features.close_cells": 1100}}
    retired_stages = ("proposals", "orientation", "descriptors", "foreground")
    node_boxes = ("candidates", "candidate_box")
    commands = "findling.pipeline.methods.lod.commands"
    inspection_rows = lazy("findling.pipeline.methods.lod.inspection:lod_rows")
    detect = lazy("findling.pipeline.methods.lod.query:lod_objects")
    embed = lazy("findling.pipeline.methods.lod.query:lod_query")

    def stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.graph.neighbours import Neighbours
        from findling.stages.ingest.catalog import Catalog
        from findling.stages.lod.calibration import Calibration
        from findling.stages.lod.candidates import Candidates
        from findling.stages.lod.categories import Categories
        from findling.stages.lod.features import Features
        from findling.stages.lod.matching import Matching
        from findling.stages.lod.objects import Objects
        from findling.stages.lod.ranking import Ranking
        from findling.stages.lod.scale import ChooseScale
        from findling.stages.lod.teaching.boxes import Teaching
        from findling.stages.lod.teaching.classes import Classes
        from findling.stages.lod.teaching.labels import KeepLabels
        from findling.stages.lod.tuning import Tuning

        finding = Catalog, KeepLabels, Features, ChooseScale, Tuning, Teaching, Candidates
        return *finding, Neighbours, Matching, Ranking, Calibration, Classes, Objects, Categories

    def migrate_settings(self, values: Mapping[str, object]) -> Mapping[str, object]:
        if "foreground.prior" not in values:
            return values
        # A store of release 0.1.0, most of whose settings have gone or changed their meaning.
        kept = {name: value for name, value in values.items() if name.startswith(_LASTING_SETTINGS)}
        return {name: value for name, value in kept.items() if value != "none"}

    def machine_settings(self) -> Mapping[str, Callable[[], object]]:
        from findling.stages.backbone.devices import gpu_workers

        return {"features.backend": lambda: "torch" if gpu_workers() else "onnx"}

    def decoded(self, image: Dataset) -> Dataset:
        """Release 0.1.0 kept 4-bit patch tokens, and boxes as shares of the image's sides."""
        import numpy as np

        if "tokens" not in image:
            return image
        packed, meaning = image.tokens.values, {"meaning": "Each cell's token, up to scale."}
        tokens = np.hstack([packed & 15, packed >> 4]).astype(np.int8) - 8
        grid = tokens.reshape(*image.grid.values, tokens.shape[1])
        boxes = image.candidate_box.values * np.tile(image.geometry.values[:2], 2)
        return image.assign(
            tokens=(("row", "column", "channel"), grid, meaning),
            candidate_box=(("candidate", "edge"), boxes, {"meaning": "x0, y0, x1, y1, in pixels."}),
        )
