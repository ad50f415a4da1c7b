"""Commands that start work."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

import findling
from findling.pipeline.cli.app import (
    Config,
    Json,
    Method,
    Preset,
    Seed,
    Settings,
    Source,
    Store,
    Until,
    app,
    parse_settings,
)
from findling.pipeline.cli.terminal import say, say_json, say_table, size

if TYPE_CHECKING:
    from findling.pipeline.operations.status import RunStatus

Workers = Annotated[
    int | None, Option(help="Local workers; by default, as many as fit. 0 uses this process.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Use this Dask cluster; or DASK_SCHEDULER_ADDRESS.")
]
Pem = Annotated[str | None, Option(metavar="FILE", help="For a tls:// scheduler.")]
AllowRemovals = Annotated[
    bool, Option("--allow-removals", help="Accept a source that has lost most of its files.")
]
Reset = Annotated[
    bool, Option("--reset", help="Start from the default settings, and not from the store's.")
]
Frozen = Annotated[
    bool, Option("--frozen", help="Label new images with the stored models; change nothing else.")
]


@app.command()
def demo(folder: Annotated[str, Option(help="Where to work.")] = "findling-demo") -> None:
    """Find the objects in a few sample photographs, and write a report."""
    from findling.pipeline.cli.bars import watching

    with watching() as observer:
        page = findling.demo(folder, observer=observer)
    say(f"Open the report in a browser: {page}")


@app.command()
def discover(
    source: Source,
    store: Store,
    method: Method = None,
    preset: Preset = None,
    config: Config = None,
    settings: Settings = None,
    seed: Seed = None,
    reset: Reset = False,
    until: Until = None,
    allow_removals: AllowRemovals = False,
    frozen: Frozen = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls_ca_file: Pem = None,
    tls_cert: Pem = None,
    tls_key: Pem = None,
) -> None:
    """Find the objects in SOURCE. Run again, it does only what is missing or changed."""
    from findling.pipeline.cli.bars import watching

    with watching() as observer:
        outcome = findling.discover(
            source,
            store,
            method=method,
            preset=preset,
            config=config,
            settings=parse_settings(settings),
            seed=seed,
            reset=reset,
            until=until,
            allow_removals=allow_removals,
            frozen=frozen,
            workers=workers,
            scheduler=scheduler,
            tls=findling.Tls(tls_ca_file, tls_cert, tls_key),
            observer=observer,
        )
    _summarise(outcome, store)


@app.command()
def resume(
    store: Store,
    source: Annotated[str | None, Option(help="Where a moved source now is.")] = None,
    settings: Settings = None,
    until: Until = None,
    allow_removals: AllowRemovals = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Also try again images that killed a worker.")
    ] = False,
    frozen: Annotated[
        bool | None,
        Option(help="Use the stored models, or learn them again. By default, as the last run did."),
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls_ca_file: Pem = None,
    tls_cert: Pem = None,
    tls_key: Pem = None,
) -> None:
    """Carry on with the source and settings that STORE records."""
    from findling.pipeline.cli.bars import watching

    with watching() as observer:
        outcome = findling.resume(
            store,
            source=source,
            settings=parse_settings(settings),
            until=until,
            allow_removals=allow_removals,
            retry_failed=retry_failed,
            frozen=frozen,
            workers=workers,
            scheduler=scheduler,
            tls=findling.Tls(tls_ca_file, tls_cert, tls_key),
            observer=observer,
        )
    _summarise(outcome, store)


def _summarise(outcome: "RunStatus", store: str) -> None:
    images, quoted = outcome.images, shlex.quote(store)
    say(f"{images.listed} files: {images.ok} ok, {images.skipped} skipped, {images.failed} failed.")
    failed = [file for file in outcome.files if file.status == "failed"][:5]
    for file in failed:
        say(f"  {file.key}: {file.reason}")
    if images.skipped or images.failed > len(failed):
        say(f"For each file's reason: findling status {quoted} --all-files")
    if outcome.state == "complete":
        say(f"To see the objects: findling report {quoted} FOLDER")
    else:
        say(f"Stopped as asked. To carry on: findling resume {quoted}")


@app.command()
def submit(
    source: Source,
    store: Store,
    image: Annotated[str, Option(help="Container image; see deploy/Dockerfile.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the YAML.")] = False,
    method: Method = None,
    preset: Preset = None,
    config: Config = None,
    settings: Settings = None,
    seed: Seed = None,
    reset: Reset = False,
    until: Until = None,
    allow_removals: AllowRemovals = False,
    frozen: Frozen = False,
    name: Annotated[str | None, Option(help="By default, made from STORE.")] = None,
    namespace: Annotated[str | None, Option(help="By default, the current context's.")] = None,
    workers: Annotated[int, Option(help="Worker pods.")] = 2,
    worker_cpus: Annotated[int, Option(help="Per pod; each runs one process.")] = 1,
    worker_memory: Annotated[str | None, Option(help="Per pod; by default 2Gi a CPU.")] = None,
    scheduler_cpus: int = 1,
    scheduler_memory: str = "2Gi",
    runner_cpus: int = 1,
    runner_memory: str = "4Gi",
    restarts: Annotated[int, Option(help="How often a failed run resumes by itself.")] = 5,
    service_account: str | None = None,
    secret: Annotated[str | None, Option(help="Its keys become the pods' environment.")] = None,
    image_pull_secret: str | None = None,
    volume_claim: Annotated[str | None, Option(help="Mounted at /data.")] = None,
) -> None:
    """Start `discover` as a Kubernetes DaskJob. Submitting again resumes."""
    outcome = findling.submit(
        source,
        store,
        image=image,
        dry_run=dry_run,
        method=method,
        preset=preset,
        config=config,
        settings=parse_settings(settings),
        seed=seed,
        reset=reset,
        until=until,
        allow_removals=allow_removals,
        frozen=frozen,
        name=name,
        namespace=namespace,
        workers=workers,
        worker_cpus=worker_cpus,
        worker_memory=worker_memory,
        scheduler_cpus=scheduler_cpus,
        scheduler_memory=scheduler_memory,
        runner_cpus=runner_cpus,
        runner_memory=runner_memory,
        restarts=restarts,
        service_account=service_account,
        secret=secret,
        image_pull_secret=image_pull_secret,
        volume_claim=volume_claim,
    )
    print(str(outcome).rstrip("\n"))


@app.command()
def estimate(
    source: Source,
    method: Method = "lod",
    preset: Preset = "default",
    config: Config = None,
    settings: Settings = None,
    seed: Seed = None,
    until: Until = None,
    workers: Annotated[int | None, Option(help="By default, as many as fit here.")] = None,
    json: Json = False,
) -> None:
    """Predict time, memory and store size, from a sample timed on this machine."""
    from findling.pipeline.progress import duration

    cost = findling.estimate(
        source,
        method=method or "lod",
        preset=preset or "default",
        config=config,
        settings=parse_settings(settings),
        seed=seed,
        until=until,
        workers=workers,
    )
    if json:
        say_json(asdict(cost))
        return
    peak = f"the sample's peak was {cost.sample_peak_gb:.2f} GB"
    say_table(
        [
            ("images", f"{cost.images:,} ({cost.sampled} timed)"),
            ("core-hours", f"{cost.core_hours:.3g}"),
            ("time", f"{duration(cost.wall_seconds)} on {cost.workers} worker(s)"),
            ("memory per worker", f"{cost.memory_per_worker_gb:.1f} GB ({peak})"),
            ("store size", size(cost.store_gb * 1e9)),
        ]
    )


@app.command()
def prepare() -> None:
    """Fetch the default weights and compile the kernels, ahead of a first or an offline run."""
    findling.prepare()
    say("Ready.")
