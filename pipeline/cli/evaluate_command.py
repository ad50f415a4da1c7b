"""The `evaluate` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, app
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.pipeline.registry import ranking_methods


@app.command()
def evaluate(
    predictions: Annotated[str, Argument(help="A store, a COCO JSON file or a box CSV.")],
    truth: Annotated[
        list[str],
        Option(help="COCO, YOLO, VOC, CVAT, CSV, masks or class folders; repeatable."),
    ],
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="Score only these classes.")
    ] = None,
    names: Annotated[str | None, Option(metavar="FILE", help="The gallery's names file.")] = None,
    images: Annotated[str | None, Option(help="The images' folder, for their sizes.")] = None,
    count_crowds: Annotated[
        bool, Option("--count-crowds", help="Count COCO's iscrowd annotations as objects.")
    ] = False,
    clusters: Annotated[
        int, Option(help=f"For --method {ranking_methods()}: how many to score.")
    ] = 50,
    plot: Annotated[
        str | None,
        Option(metavar="FILE.svg", help=f"For --method {ranking_methods()}: purity by coverage."),
    ] = None,
    json: Json = False,
) -> None:
    """Score predictions against truth."""
    chosen = [
        name.strip() for listed in classes or () for name in listed.split(",") if name.strip()
    ]
    scores = findling.evaluate(
        predictions,
        truth,
        classes=chosen,
        names=names,
        images=images,
        count_crowds=count_crowds,
        clusters=clusters,
        plot=plot,
    )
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
