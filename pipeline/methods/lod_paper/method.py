"""The `Method` of LOD as published. Its imports are lazy, to keep start-up quick."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from findling.pipeline.method import Box, Method

if TYPE_CHECKING:
    from PIL.Image import Image
    from xarray import Dataset

    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array


class LodPaper(Method):
    worker_bytes = 3e9
    label_score = 0.3
    node_boxes = ("proposals", "node_box")
    commands = "findling.pipeline.methods.lod_paper.commands"

    def stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.ingest.catalog import Catalog
        from findling.stages.lod_paper.categories import PaperCategories
        from findling.stages.lod_paper.descriptors import PaperDescriptors
        from findling.stages.lod_paper.features import PaperFeatures
        from findling.stages.lod_paper.matching import PaperMatching, PaperNeighbours
        from findling.stages.lod_paper.objects import PaperObjects
        from findling.stages.lod_paper.proposals import PaperProposals
        from findling.stages.lod_paper.ranking import PaperRanking

        return (
            Catalog,
            PaperFeatures,
            PaperProposals,
            PaperDescriptors,
            PaperNeighbours,
            PaperMatching,
            PaperRanking,
            PaperObjects,
            PaperCategories,
        )

    def decoded(self, image: Dataset) -> Dataset:
        from findling.stages.kernels.lod_paper.pooling import STRIDE

        for name in {"activations", "saliency"} & image.keys():
            columns, rows = image.seen_size.values // STRIDE
            grid = image[name].values.reshape(rows, columns, *image[name].shape[1:])
            image[name] = ("row", "column", *image[name].dims[1:]), grid, image[name].attrs
        return image

    def inspection_rows(self, snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
        from findling.pipeline.methods.lod_paper.inspection import paper_rows

        return paper_rows(snapshot, image_id, picture)

    def embed(self, snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
        from findling.pipeline.methods.lod_paper.query import paper_query

        return paper_query(snapshot, picture, box)
