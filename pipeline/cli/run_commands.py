"""Commands that start work."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from typer import Option

import findling
from findling.pipeline.cli import terminal
from findling.pipeline.cli.app import Json, Source, Store, app, command, with_progress
from findling.pipeline.cli.terminal import log, say, say_choices, say_json, say_table
from findling.pipeline.options import DiscoverOptions, EstimateOptions, ResumeOptions, SubmitOptions
from findling.storage_schemas.errors import FindlingError

if TYPE_CHECKING:
    from findling.pipeline.operations.status import RunStatus


def _use_log_format(name: str) -> str:
    if name == "json":
        terminal.log_as_json()
    return name


LogFormat = Annotated[
    Literal["text", "json"],
    Option(callback=_use_log_format, is_eager=True, help="With json, one event a line."),
]


@app.command()
def demo(folder: Annotated[str, Option(help="Where to work.")] = "findling-demo") -> None:
    """Find the objects in a few sample photographs, and write a report."""
    page = with_progress(findling.demo)(folder)
    say(f"Open the report in a browser: {page}")


@command
def discover(
    source: Source, store: Store, log_format: LogFormat = "text", **options: Unpack[DiscoverOptions]
) -> None:
    """Find the objects in SOURCE. Run again, it does only what is missing or changed."""
    _summarise(with_progress(findling.discover)(source, store, **options), store)


@command
def resume(store: Store, log_format: LogFormat = "text", **options: Unpack[ResumeOptions]) -> None:
    """Carry on with the source and settings that STORE records."""
    _summarise(with_progress(findling.resume)(store, **options), store)


def _summarise(outcome: "RunStatus", store: str) -> None:
    images, quoted = outcome.images, shlex.quote(store)
    fields = {"event": "run_end", "state": outcome.state, "images": images.model_dump()}
    log.debug("%s: %s", store, outcome.state, extra={"fields": fields})
    say(f"{images}.")
    failed = [file for file in outcome.files if file.status == "failed"][:5]
    for file in failed:
        say(f"  {file.key}: {file.reason}")
    if images.skipped or images.failed > len(failed):
        say(f"For each file's reason: findling status {quoted} --all-files")
    say_choices({stage.name: stage.summary for stage in outcome.stages})
    if outcome.state != "complete":
        say(f"Stopped as asked. To carry on: findling resume {quoted}")
        return
    try:
        _say_totals(store)
    except FindlingError as error:  # the run itself has succeeded
        say(f"Cannot count the objects. {error.cause} To check the store: findling verify {quoted}")
    say(f"To see the objects: findling report {quoted} FOLDER")


def _say_totals(store: str) -> None:
    from findling.pipeline.results.totals import totals
    from findling.pipeline.snapshot.file_statuses import image_statuses
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.ingest.reading import is_read_in_part

    found = totals(snapshot := Snapshot.of(store))
    if count := int(snapshot.images.total("in_part")):
        files = image_statuses(snapshot.catalog, snapshot.images, "in_part")
        first = next(file for file in files if is_read_in_part(file.reason))
        say(f"{count} read only in part, such as {first.key}: {first.reason}.")
    about, at_least = ("", "") if found.is_exact else ("about ", "at least ")
    rest = f" ({found.uncategorised:,} uncategorised)" if found.uncategorised else ""
    say(f"Exported by default{'' if found.is_exact else ', estimated from a sample'}:")
    rows = [
        ("objects", f"{about}{found.objects:,}{rest}"),
        ("categories", f"{at_least}{found.categories:,}"),
        ("images with none", f"{about}{found.empty_images:,}"),
    ]
    say_table(rows, indent=2)


@command
def submit(
    source: Source,
    store: Store,
    image: Annotated[str, Option(help="Container image; see deploy/Dockerfile.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the YAML.")] = False,
    **options: Unpack[SubmitOptions],
) -> None:
    """Start `discover` as a Kubernetes DaskJob. Submitting again resumes or resizes it."""
    outcome = findling.submit(source, store, image=image, dry_run=dry_run, **options)
    print(str(outcome).rstrip("\n"))


@command
def estimate(source: Source, json: Json = False, **options: Unpack[EstimateOptions]) -> None:
    """Predict time, memory and store size, from a sample timed on this machine."""
    from findling.pipeline.progress import duration

    cost = findling.estimate(source, **options)
    if json:
        say_json(asdict(cost))
        return
    peak = f"the sample's peak was {cost.sample_peak_gb:.2f} GB"
    rows = [
        ("images", f"{cost.images:,} ({cost.sampled} timed)"),
        ("core-hours", f"{cost.core_hours:.3g}"),
        ("time", f"{duration(cost.wall_seconds)} on {cost.workers} worker(s)"),
        ("memory per worker", f"{cost.memory_per_worker_gb:.1f} GB ({peak})"),
        ("store size", terminal.format_bytes(cost.store_gb * 1e9)),
    ]
    say_table([*rows, *cost.summaries.items()])


@app.command()
def prepare() -> None:
    """Fetch the default weights and compile the kernels, ahead of a first or an offline run."""
    findling.prepare()
    say("Ready.")
