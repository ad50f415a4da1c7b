"""The `Method` of LOD as published. Its imports are lazy, to keep start-up quick."""

from __future__ import annotations

from typing import TYPE_CHECKING

from findling.pipeline.method import Method, lazy

if TYPE_CHECKING:
    from xarray import Dataset

    from findling.stages.protocol import Stage


class LodPaper(Method):
    worker_bytes = 3e9
    label_score = 0.3
    node_boxes = ("proposals", "node_box")
    commands = "findling.pipeline.methods.lod_paper.commands"
    inspection_rows = lazy("findling.pipeline.methods.lod_paper.inspection:paper_rows")
    embed = lazy("findling.pipeline.methods.lod_paper.query:paper_query")

    def stages(self) -> tuple[type[Stage], ...]:
        from findling.stages.ingest.catalog import Catalog
        from findling.stages.lod_paper import matching
        from findling.stages.lod_paper.categories import PaperCategories
        from findling.stages.lod_paper.features import PaperFeatures
        from findling.stages.lod_paper.objects import PaperObjects
        from findling.stages.lod_paper.proposals import PaperProposals
        from findling.stages.lod_paper.ranking import PaperRanking

        graph = matching.PaperDescriptors, matching.PaperNeighbours, matching.PaperMatching
        ranking = PaperRanking, PaperObjects, PaperCategories
        return Catalog, PaperFeatures, PaperProposals, *graph, *ranking

    def decoded(self, image: Dataset) -> Dataset:
        from findling.stages.kernels.lod_paper.regions import STRIDE

        for name in {"activations", "saliency"} & image.keys():
            columns, rows = image.seen_size.values // STRIDE
            grid = image[name].values.reshape(rows, columns, *image[name].shape[1:])
            image[name] = ("row", "column", *image[name].dims[1:]), grid, image[name].attrs
        return image
