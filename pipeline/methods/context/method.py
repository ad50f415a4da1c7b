"""The `Method` of context prediction. Its imports are lazy, to keep start-up quick."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from findling.pipeline.method import Box, Method

if TYPE_CHECKING:
    from pathlib import Path

    from PIL.Image import Image
    from xarray import Dataset

    from findling.pipeline.output.curves import PurityCoverage
    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array


class Context(Method):
    worker_bytes = 2e9
    label_score = 0.33
    ranks_clusters = True
    commands = "findling.pipeline.methods.context.commands"

    def stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.context import (
            clusters,
            duplicates,
            halving,
            hog,
            retrieval,
            seeds,
            stuff_training,
            whitening,
        )
        from findling.stages.ingest.catalog import Catalog

        return (
            Catalog,
            hog.Hog,
            duplicates.Duplicates,
            whitening.Whiten,
            seeds.Seeds,
            retrieval.Retrieval,
            stuff_training.Stuff,
            halving.Verify,
            clusters.Clusters,
            clusters.ContextObjects,
            clusters.ContextCategories,
        )

    def post_stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.context.transfer import Transfer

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
