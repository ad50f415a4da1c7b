"""Commands that look into a store, or look after it."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Store, app
from findling.pipeline.cli.terminal import format_bytes, say, say_choices, say_json, say_table
from findling.storage_schemas.errors import FindlingError

if TYPE_CHECKING:
    from findling.pipeline.inspection.arrays import RoundSummary


@app.command()
def status(
    store: Store,
    all_files: Annotated[
        bool, Option("--all-files", help="List every file that was skipped or failed.")
    ] = False,
    json: Json = False,
) -> None:
    """Show stages, progress, timings and failures. Needs no cluster."""
    from findling.pipeline.progress import duration, time_left

    run = findling.status(store, all_files=all_files)
    if json:
        say_json(run.model_dump(mode="json"))
        return
    images = run.images
    say(f"{run.store}: {run.state}" + (f", held by {run.holder}" if run.holder else ""))
    say(f"Method {run.method}{' (frozen)' if run.frozen else ''}, on {run.source}")
    say(f"{images}\n")
    rows: list[tuple[object, ...]] = [("stage", "state", "rounds", "units", "core time", "")]
    for stage in run.stages:
        state = "kept" if stage.kept and stage.state == "complete" else stage.state
        units, spent = f"{stage.units_done}/{stage.units_total}", duration(stage.core_seconds)
        rows.append((stage.name, state, stage.rounds, units, spent, time_left(stage)))
    say_table(rows)
    say_choices({stage.name: stage.summary for stage in run.stages})
    for failure in run.failures:
        say(f"\nFailed: {failure.stage}, unit {failure.unit}")
        say_table([("cause", failure.cause), ("remedy", failure.remedy)], indent=2)
    if run.files:
        say()
        say_table([(file.status, file.key, file.reason) for file in run.files])
        if images.skipped + images.failed > len(run.files) and not all_files:
            say("... and more: add --all-files.")
    if images.failed:
        say("`findling resume` tries again those that could not be read, or have changed since.")
    if run.state == "interrupted":
        say("\n`findling resume` carries on from here.")


@app.command()
def inspect(
    store: Store,
    target: Annotated[str | None, Argument(metavar="[STAGE[/ARRAY]]")] = None,
    image: Annotated[
        str | None, Option(metavar="KEY", help="Draw what each stage made of this image.")
    ] = None,
    out: Annotated[str | None, Option(help="The PNG to write; by default a temporary one.")] = None,
    json: Json = False,
) -> None:
    """Show each array's meaning, shape, size and statistics, during a run too."""
    if image is not None:
        say(str(findling.inspect_image(store, image, out)))
        return
    stages = findling.inspect(store, target)
    if json:
        say_json([asdict(stage) for stage in stages])
        return
    for stage in stages:
        settings = "".join(f", {name}={value}" for name, value in stage.settings.items())
        say(f"{stage.name}: {stage.state}{settings}")
        if stage.summary:
            say(f"  {stage.summary}")
        for stored in stage.rounds:
            _show_round(stored)
        say()


def _format_statistics(values: dict[str, float] | dict[str, float | str]) -> str:
    return ", ".join(
        f"{name} {value!r}" if isinstance(value, str) else f"{name} {value:.6g}"
        for name, value in values.items()
    )


def _show_round(stored: "RoundSummary") -> None:
    say(f"  {stored.name}: {stored.units} unit(s), the first at {stored.first_unit}")
    if stored.totals:
        say(f"    totals: {_format_statistics(stored.totals)}")
    for array in stored.arrays:
        shape = ", ".join(f"{dim}: {n}" for dim, n in zip(array.dims, array.shape, strict=True))
        say(f"    {array.name}  {array.dtype} ({shape})  {format_bytes(array.bytes)}")
        say(f"        {array.meaning}")
        if array.statistics:
            is_all = array.sampled_units == stored.units
            part = "" if is_all else f" (in {array.sampled_units} of the units)"
            say(f"        {_format_statistics(array.statistics)}{part}")


@app.command()
def verify(store: Store) -> None:
    """Read everything back and name what is damaged. The next `resume` redoes that."""
    checked = findling.verify(store)
    for failure in checked.damaged:
        say(failure.cause)
    if checked.damaged:
        raise FindlingError(
            f"{len(checked.damaged)} of {checked.units} units are damaged.",
            "Run `findling resume` to redo them.",
        )
    say(f"All {checked.units} units are sound.")


@app.command()
def clean(
    store: Store,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much would go.")] = False,
) -> None:
    """Delete superseded stage outputs, and nothing else."""
    freed = findling.clean(store, dry_run=dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    say(f"{verb} {freed.units} superseded unit(s), {format_bytes(freed.bytes)}.")
