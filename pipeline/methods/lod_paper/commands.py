"""The command that gives the LOD paper's table."""

from dataclasses import asdict
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Source, command, with_progress
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.pipeline.options import TableOptions
from findling.storage_schemas.errors import UsageError


@command
def table(
    source: Source,
    folder: Annotated[
        str, Argument(help="For the plots and stores: new, empty or an earlier one.")
    ],
    truth: Annotated[list[str], Option(help="VOC XML, COCO JSON or YOLO text; repeatable.")],
    sizes: Annotated[
        str | None,
        Option(metavar="N,N", help="Smaller runs to time, or `none`; by default 1/8, 1/4 and 1/2."),
    ] = None,
    json: Json = False,
    **options: Unpack[TableOptions],
) -> None:
    """Run --method lod-paper with each ranker, and give the paper's table and plots."""
    counts = None if sizes is None else _parse_sizes(sizes)
    result = with_progress(findling.table)(source, folder, truth, sizes=counts, **options)
    if json:
        say_json(asdict(result))
        return
    rows = [("Ranker", "Proposals", "Features", "CorLoc", "odAP50", "odAP@[50:95]")]
    for row in result.rows:
        figures = (f"{row.corloc:6.1f}", f"{row.odap50:6.2f}", f"{row.odap:12.2f}")
        rows.append((row.ranker, row.proposals, row.features, *figures))
    say_table(rows)
    say(f"\n{result.images} images scored. The plots are recall.svg and time.svg, in {folder}")


def _parse_sizes(sizes: str) -> list[int]:
    try:
        return [] if sizes.lower() == "none" else [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError(f"--sizes cannot be {sizes!r}.", "Give numbers such as 100,200.") from None
