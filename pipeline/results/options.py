"""The options of the commands that read results, declared once as `pipeline.options` explains."""

from typing import Annotated, TypedDict

from findling.pipeline.options import Flag
from findling.pipeline.registry import ranking_methods
from findling.storage_schemas.io.locations import Location

MinScore = Annotated[
    float | None, Flag("Least score. By default, that of a usable label; 0 gives all.")
]
_FORMAT_HELP = (
    "coco, yolo, voc, cvat, label-studio, parquet, csv, counts, crops or zarr. "
    "By default, what OUT's suffix suggests."
)
_SHAPES_HELP = (
    "boxes, polygons or masks. By default polygons in coco, masks in parquet, and otherwise boxes."
)
_FOR_RANKING = f"For --method {ranking_methods()}"


class ReportOptions(TypedDict, total=False):
    min_score: MinScore
    names: Annotated[Location | None, Flag("Start from the names that a gallery saved.", "FILE")]
    max_images: Annotated[int, Flag("Of a larger collection, draw a sample.", default=2000)]


class ExportOptions(TypedDict, total=False):
    format: Annotated[str | None, Flag(_FORMAT_HELP)]
    names: Annotated[Location | None, Flag("Name, merge and drop categories.", "FILE.json")]
    min_score: MinScore
    shapes: Annotated[str | None, Flag(_SHAPES_HELP)]
    val_fraction: Annotated[
        float | None, Flag("For yolo and voc: the share to hold out; 0.2 by default.")
    ]
    image_url: Annotated[str | None, Flag("For label-studio: where it will find OUT/images.")]
    keep_metadata: Annotated[
        bool, Flag("Copy images with their metadata, locations included.", default=False)
    ]
    stage: Annotated[str | None, Flag("For zarr: the stage to write; by default the results.")]


class SearchOptions(TypedDict, total=False):
    count: Annotated[int | None, Flag("How many to list: 20, or with --min-similarity all.")]
    min_similarity: Annotated[float | None, Flag("The least cosine to list.")]
    min_score: Annotated[float, Flag("Search only objects that score this much.", default=0)]


class EvaluateOptions(TypedDict, total=False):
    names: Annotated[Location | None, Flag("The gallery's names file.", "FILE")]
    images: Annotated[Location | None, Flag("The images' folder, for their sizes.")]
    count_crowds: Annotated[
        bool, Flag("Count COCO's iscrowd annotations as objects.", default=False)
    ]
    clusters: Annotated[int, Flag(f"{_FOR_RANKING}: how many to score.", default=50)]
    plot: Annotated[Location | None, Flag(f"{_FOR_RANKING}: purity by coverage.", "FILE.svg")]
