"""Commands that make something from a finished store."""

from typing import Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import MinScore, Store, app
from findling.pipeline.cli.terminal import say


@app.command()
def report(
    store: Store,
    folder: Annotated[str, Argument(help="A new or empty folder, or an earlier report.")],
    min_score: MinScore = None,
    names: Annotated[
        str | None, Option(metavar="FILE", help="Start from the names that a gallery saved.")
    ] = None,
    max_images: Annotated[int, Option(help="Of a larger collection, draw a sample.")] = 2000,
) -> None:
    """Write the offline gallery, FOLDER/index.html, in which to browse and name the objects."""
    page = findling.report(store, folder, min_score=min_score, names=names, max_images=max_images)
    say(f"Open the report in a browser: {page}")


@app.command()
def export(
    store: Store,
    out: Annotated[
        str, Argument(help="A path or URL: a folder for yolo, voc, label-studio, crops and zarr.")
    ],
    format: Annotated[
        str | None,
        Option(
            help="coco, yolo, voc, cvat, label-studio, parquet, csv, counts, crops or zarr. "
            "By default, what OUT's suffix suggests."
        ),
    ] = None,
    names: Annotated[
        str | None, Option(metavar="FILE.json", help="Name, merge and drop categories.")
    ] = None,
    min_score: MinScore = None,
    shapes: Annotated[
        str | None,
        Option(
            help="boxes, polygons or masks. "
            "By default polygons in coco, masks in parquet, and otherwise boxes."
        ),
    ] = None,
    val_fraction: Annotated[
        float | None, Option(help="For yolo and voc: the share to hold out; 0.2 by default.")
    ] = None,
    image_url: Annotated[
        str | None, Option(help="For label-studio: where it will find OUT/images.")
    ] = None,
    keep_metadata: Annotated[
        bool,
        Option("--keep-metadata", help="Copy images with their metadata, locations included."),
    ] = False,
    stage: Annotated[
        str | None, Option(help="For zarr: the stage to write; by default the results.")
    ] = None,
) -> None:
    """Write the objects as labels; see docs/export-labels.md."""
    count = findling.export(
        store,
        out,
        format=format,
        names=names,
        min_score=min_score,
        shapes=shapes,
        val_fraction=val_fraction,
        image_url=image_url,
        keep_metadata=keep_metadata,
        stage=stage,
    )
    say(f"Wrote {count} {'arrays' if stage else 'objects'} to {out}")
