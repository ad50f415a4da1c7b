"""Commands that find similar objects and near-duplicate images."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Store, app
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.storage_schemas.errors import UsageError


@app.command()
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
    count: Annotated[
        int | None, Option(help="How many to list: 20, or with --min-similarity all.")
    ] = None,
    min_similarity: Annotated[float | None, Option(help="The least cosine to list.")] = None,
    min_score: Annotated[float, Option(help="Search only objects that score this much.")] = 0,
    names: Annotated[str | None, Option(metavar="FILE", help="The gallery's names file.")] = None,
    json: Json = False,
) -> None:
    """List the discovered objects that are most like some examples."""
    matches = findling.search(
        store,
        images,
        box=[*map(_parse_box, box)] if box else None,
        count=count,
        min_similarity=min_similarity,
        min_score=min_score,
        names=names,
    )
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
