"""The `Method` of context prediction. Its imports are lazy, to keep start-up quick."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from findling.pipeline.method import Method, lazy

if TYPE_CHECKING:
    from xarray import Dataset

    from findling.stages.protocol import Stage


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
    commands = "findling.pipeline.methods.context.commands"
    inspection_rows = lazy("findling.pipeline.methods.context.inspection:context_rows")
    report_figures = lazy("findling.pipeline.methods.context.inspection:context_figures")
    purity_coverage = lazy("findling.pipeline.methods.context.purity_coverage:purity_coverage")
    embed = lazy("findling.pipeline.methods.context.query:context_query")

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
