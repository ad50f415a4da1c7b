"""The `Method` of context prediction. Its imports are lazy, to keep start-up quick."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from findling.pipeline.method import Box, Method

if TYPE_CHECKING:
    from pathlib import Path

    from PIL.Image import Image
    from xarray import Dataset

    from findling.pipeline.output.plot import PurityCoverage
    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array


class Context(Method):
    worker_bytes = 2e9
    label_score = 0.33
    presets: ClassVar = {
        "dinov2": {
            "hog.features": "dinov2",
            "hog.side": 224,
            "whitening.ridge": 0.01,
            "verification.predictors": 12,
            "clusters.shared": 48,
            "clusters.exclusive": True,
        }
    }
    ranks_clusters = True
    commands = "findling.pipeline.methods.context.commands"

    def stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.context.clusters import Clusters, ContextCategories, ContextObjects
        from findling.stages.context.duplicates import Duplicates
        from findling.stages.context.features import Hog
        from findling.stages.context.growth import Verify
        from findling.stages.context.retrieval import Retrieval, Seeds
        from findling.stages.context.stuff_training import Stuff
        from findling.stages.context.whitening import Whiten
        from findling.stages.ingest.catalog import Catalog

        proposing = Catalog, Hog, Duplicates, Whiten, Seeds, Retrieval
        return *proposing, Stuff, Verify, Clusters, ContextObjects, ContextCategories

    def post_stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.context.keypoints import Transfer

        return (Transfer,)

    def decoded(self, image: Dataset) -> Dataset:
        from findling.stages.context.pyramid import CODES, Level, level_shapes

        if "pages" not in image:
            return image
        cells = image.pages.values.reshape(-1, CODES)
        for level, (rows, columns) in enumerate(level_shapes(*image.working_size.values.tolist())):
            codes, cells = cells[: rows * columns], cells[rows * columns :]
            features = Level(codes.reshape(rows, columns, CODES).copy()).features
            image[f"hog_{level}"] = (f"row_{level}", f"column_{level}", "channel"), features
        return image.drop_dims("page")

    def inspection_rows(self, snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
        from findling.pipeline.methods.context.inspection import context_rows

        return context_rows(snapshot, image_id, picture)

    def embed(self, snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
        from findling.pipeline.methods.context.query import context_query

        return context_query(snapshot, picture, box)

    def report_figures(self, snapshot: Snapshot) -> Iterable[tuple[str, Image]]:
        from findling.pipeline.methods.context.inspection import context_figures

        return context_figures(snapshot)

    def purity_coverage(
        self,
        snapshot: Snapshot,
        truth: Sequence[Path],
        classes: Sequence[str],
        clusters: int,
        count_crowds: bool,
    ) -> PurityCoverage:
        from findling.pipeline.methods.context.purity_coverage import purity_coverage

        return purity_coverage(snapshot, truth, classes, clusters, count_crowds=count_crowds)
