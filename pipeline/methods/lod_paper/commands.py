"""The command that gives the LOD paper's table."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Config, Json, Seed, Settings, Source, app, parse_settings
from findling.pipeline.cli.run_commands import Pem, Scheduler, Workers
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.storage_schemas.errors import UsageError


@app.command()
def table(
    source: Source,
    folder: Annotated[
        str, Argument(help="For the plots and stores: new, empty or an earlier one.")
    ],
    truth: Annotated[list[str], Option(help="VOC XML, COCO JSON or YOLO text; repeatable.")],
    self_supervised: Annotated[
        bool, Option("--self-supervised", help="Add rows that use no supervised weights.")
    ] = False,
    boxes: Annotated[
        str | None, Option(metavar="FILE", help="Add rows with these boxes as the proposals.")
    ] = None,
    sizes: Annotated[
        str | None,
        Option(metavar="N,N", help="Smaller runs to time, or `none`; by default 1/8, 1/4 and 1/2."),
    ] = None,
    stores: Annotated[str | None, Option(help="A folder or URL to keep the stores in.")] = None,
    config: Config = None,
    settings: Settings = None,
    seed: Seed = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls_ca_file: Pem = None,
    tls_cert: Pem = None,
    tls_key: Pem = None,
    json: Json = False,
) -> None:
    """Run --method lod-paper with each ranker, and give the paper's table and plots."""
    from findling.pipeline.cli.bars import watching

    with watching() as observer:
        made = findling.table(
            source,
            folder,
            truth,
            self_supervised=self_supervised,
            boxes=boxes,
            sizes=None if sizes is None else _numbers(sizes),
            stores=stores,
            config=config,
            settings=parse_settings(settings),
            seed=seed,
            workers=workers,
            scheduler=scheduler,
            tls=findling.Tls(tls_ca_file, tls_cert, tls_key),
            observer=observer,
        )
    if json:
        say_json(asdict(made))
        return
    rows = [("Ranker", "Proposals", "Features", "CorLoc", "odAP50", "odAP@[50:95]")]
    for row in made.rows:
        figures = (f"{row.corloc:6.1f}", f"{row.odap50:6.2f}", f"{row.odap:12.2f}")
        rows.append((row.ranker, row.proposals, row.features, *figures))
    say_table(rows)
    say(f"\n{made.images} images scored. The plots are recall.svg and time.svg, in {folder}")


def _numbers(sizes: str) -> list[int]:
    try:
        return [] if sizes.lower() == "none" else [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError(f"--sizes cannot be {sizes!r}.", "Give numbers such as 100,200.") from None
