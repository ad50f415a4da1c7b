"""Commands that show, export, search or score the objects of a finished store."""

from dataclasses import asdict
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Store, app, command
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.pipeline.options import EvaluateOptions, ExportOptions, ReportOptions, SearchOptions
from findling.storage_schemas.errors import UsageError


@command
def report(
    store: Store,
    folder: Annotated[str, Argument(help="A new or empty folder, or an earlier report.")],
    **options: Unpack[ReportOptions],
) -> None:
    """Write the offline gallery, FOLDER/index.html, in which to browse and name the objects."""
    page = findling.report(store, folder, **options)
    say(f"Open the report in a browser: {page}")


@command
def export(
    store: Store,
    out: Annotated[
        str, Argument(help="A path or URL: a folder for yolo, voc, label-studio, crops and zarr.")
    ],
    **options: Unpack[ExportOptions],
) -> None:
    """Write the objects as labels; see docs/export-labels.md."""
    count = findling.export(store, out, **options)
    say(f"Wrote {count} {'arrays' if options['stage'] else 'objects'} to {out}")


@command
def search(
    store: Store,
    images: Annotated[
        list[str], Argument(help="Examples: images' keys in the store, or any files or URLs.")
    ],
    box: Annotated[
        list[str] | None,
        Option(
            metavar="X0,Y0,X1,Y1",
            help="In pixels; repeatable, in the images' order. By default, each one's best object.",
        ),
    ] = None,
    names: Annotated[str | None, Option(metavar="FILE", help="The gallery's names file.")] = None,
    json: Json = False,
    **options: Unpack[SearchOptions],
) -> None:
    """List the discovered objects that are most like some examples."""
    boxes = [*map(_parse_box, box)] if box else None
    matches = findling.search(store, images, box=boxes, names=names, **options)
    if json:
        say_json([asdict(match) for match in matches])
    elif matches:
        rows = [
            (f"{m.similarity:.3f}", f"{m.score:.2f}", m.name, _format_box(m.box), m.key)
            for m in matches
        ]
        say_table([("similarity", "score", "category", "box", "image"), *rows])
    else:
        say("No object was found.")


def _parse_box(box: str) -> list[float]:
    try:
        x0, y0, x1, y1 = map(float, box.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise UsageError(f"--box {box} is not four numbers.", "Write --box x0,y0,x1,y1.") from None
    return [x0, y0, x1, y1]


def _format_box(box: tuple[float, ...]) -> str:
    return ",".join(f"{edge:.0f}" for edge in box)


@app.command()
def duplicates(store: Store, json: Json = False) -> None:
    """List the groups of images that are copies: resaved, resized, cropped or brightened."""
    groups = findling.duplicates(store)
    if json:
        say_json(groups)
        return
    for first, *others in groups:
        say("\n  ".join([first, *others]))
    images = sum(map(len, groups))
    say(f"\n{images} images in {len(groups)} group(s)." if groups else "No near-duplicates.")


@command
def evaluate(
    predictions: Annotated[str, Argument(help="A store, a COCO JSON file or a box CSV.")],
    truth: Annotated[
        list[str], Option(help="COCO, YOLO, VOC, CVAT, CSV, masks or class folders; repeatable.")
    ],
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="Score only these classes.")
    ] = None,
    json: Json = False,
    **options: Unpack[EvaluateOptions],
) -> None:
    """Score predictions against truth."""
    listed = ",".join(classes or ()).split(",")
    chosen = [name.strip() for name in listed if name.strip()]
    scores = findling.evaluate(predictions, truth, classes=chosen, **options)
    if json:
        say_json(asdict(scores))
        return
    measures = {
        "precision": scores.precision,
        "recall": scores.overall_recall,
        "F1": scores.f1,
        "F1 with categories named": scores.named_f1,
        "F1 at the best threshold": scores.best_f1,
        "CorLoc": scores.corloc,
        "AP50": scores.ap50,
        "mAP50, with classes": scores.map50,
        "mask AP50": scores.mask_ap50,
        "box AP50 where there are masks": scores.ap50_where_masks,
        "odAP50": scores.odap50,
        "odAP@[50:95]": scores.odap,
        f"purity of {scores.categories} categories": scores.purity,
    }
    say_table([(name, f"{value:5.1f}") for name, value in measures.items() if value is not None])
    by_class = {
        "Recall by class, of all candidates": scores.recall,
        "AP50 by class": scores.ap50_by_class,
    }
    for title, values in by_class.items():
        if values:
            say(f"\n{title}")
            say_table([(name, f"{value:5.1f}") for name, value in values.items()], indent=2)
    if curves := scores.purity_coverage:
        say(f"\nArea under purity against coverage, {curves.clusters} clusters")
        areas = [(name, curve.area) for name, curve in curves.named_curves().items()]
        areas.append(("verified members, labels shuffled", curves.shuffled_area))
        say_table([(name, f"{area:5.1f}") for name, area in areas], indent=2)
    counts = [f"{n} {name.replace('_', ' ')}" for name, n in asdict(scores.images).items() if n]
    say(f"\nImages: {', '.join(counts)}")
    for note in scores.notes:
        say(f"Note: {note}")
