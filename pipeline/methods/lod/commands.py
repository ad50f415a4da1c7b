"""The default method's commands, which learn from labels or from photographs."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Source, Store, command, with_progress
from findling.pipeline.cli.terminal import printable, say, say_json, say_table
from findling.pipeline.options import ClusterOptions, SetOption


@command
def teach(
    store: Store,
    labels: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Labels, or the gallery's saved file; repeatable."),
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="The boxes are only examples, and others may be missing.")
    ] = False,
    forget: Annotated[bool, Option("--forget", help="Drop all the earlier labels.")] = False,
    json: Json = False,
    **options: Unpack[ClusterOptions],
) -> None:
    """Learn from your labels which objects you want, and bring STORE up to date."""
    run = with_progress(findling.teach)
    classes = run(store, labels or (), partial=partial, forget=forget, **options)
    if json:
        say_json([asdict(each) for each in classes])
        return
    if not classes:
        say("The store has no labels now, and its categories are those that were discovered.")
        return
    rows: list[Sequence[object]] = [("class", "your boxes", "held back", "right", "AP50", "")]
    for each in classes:
        scores = ("-" if score is None else f"{score:.0f}%" for score in (each.right, each.ap50))
        advice = "needs more examples" if each.needs_more else ""
        rows.append((printable(each.name), each.boxes, each.held_back, *scores, advice))
    say_table(rows)
    say(f"To see the objects: findling report {shlex.quote(store)} FOLDER")


@command
def learn_head(
    source: Source,
    out: Annotated[str, Argument(help="The safetensors file to write.")],
    scenes: Annotated[int, Option(help="Made-up scenes to train on.")] = 3600,
    seed: Annotated[int, Option(help="Seed of the scenes and the training.")] = 0,
    **options: Unpack[SetOption],
) -> None:
    """Learn an instance head from the photographs in SOURCE, as another backbone needs."""
    findling.learn_head(source, out, scenes=scenes, seed=seed, **options)
    say(f"Use it with --set features.head={shlex.quote(out)}")
