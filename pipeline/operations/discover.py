"""Starting runs: here, on a cluster, or on Kubernetes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from findling.cluster.address import SchedulerAddress
from findling.cluster.kubernetes import JobOptions, Submission, job_manifests, render, submit_job
from findling.cluster.session import Client, Placement
from findling.pipeline.config import (
    configure,
    flatten,
    gather,
    kept_settings,
    machine_settings,
    preset_settings,
    recorded,
)
from findling.pipeline.operations.status import RunStatus, status
from findling.pipeline.progress import LogObserver, Observer
from findling.pipeline.registry import DEFAULT_METHOD
from findling.pipeline.runner.frozen import refuse_method
from findling.pipeline.runner.launch import launch, stored_record
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.store import Store


@dataclass(frozen=True)
class Tls:
    """PEM files, for a `tls://` scheduler."""

    ca_file: Location | None = None
    cert: Location | None = None
    key: Location | None = None


def discover(
    source: Location,
    store: Location,
    *,
    method: str | None = None,
    preset: str | None = None,
    config: Location | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    reset: bool = False,
    until: str | None = None,
    allow_removals: bool = False,
    frozen: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    tls: Tls | None = None,
    client: Client | None = None,
    observer: Observer | None = None,
) -> RunStatus:
    """Find the objects in `source`, doing only what `store` lacks.

    A new store gets the method "lod" and the default settings, and an existing one keeps its own
    unless `reset` is set. `settings`, such as {"neighbours.count": 20}, override those in the TOML
    file `config`, and those the `preset`'s: "thorough" finds more small objects, and takes longer.
    The work runs on `client` or `scheduler` if given, and otherwise on this machine.
    Progress goes to the logger "findling".
    With `frozen`, new and changed images are labelled with the store's models and settings, and
    every other object stays as it is.
    """
    opened, given = Store.at(store), gather(config, settings)
    if method is not None:  # bad settings are refused before the store is asked
        configure(method, preset_settings(method, preset) | given, seed)
    placement, record = place_work(workers, scheduler, tls, client), stored_record(opened)
    method = method or (record.method if record else DEFAULT_METHOD)
    if frozen:
        refuse_method(method)
    given = preset_settings(method, preset) | given
    kept = kept_settings(method, record, reset=reset)
    if seed is not None:
        kept = {name: value for name, value in kept.items() if not name.endswith(".seed")}
    chosen = {} if placement.is_remote else machine_settings(method, kept | given)
    configuration = configure(method, chosen | kept | given, seed)
    launch(
        absolute(source, "The source"),
        opened,
        configuration,
        placement,
        observer or LogObserver(),
        command="discover",
        until=until,
        allow_removals=allow_removals,
        frozen=frozen,
    )
    return _outcome(store)


def resume(
    store: Location,
    *,
    source: Location | None = None,
    settings: Mapping[str, object] | None = None,
    until: str | None = None,
    allow_removals: bool = False,
    retry_failed: bool = False,
    frozen: bool | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    tls: Tls | None = None,
    client: Client | None = None,
    observer: Observer | None = None,
) -> RunStatus:
    """Run `discover` again with the recorded source and settings, or with these in their place.

    With `retry_failed`, images that have killed a worker are tried again too.
    A frozen run stays frozen, unless `frozen` is False.
    """
    opened = Store.at(store)
    record = opened.record()
    frozen = record.frozen if frozen is None else frozen
    if frozen:
        refuse_method(record.method)
    launch(
        record.source if source is None else absolute(source, "The source"),
        opened,
        configure(record.method, recorded(record) | flatten(settings or {})),
        place_work(workers, scheduler, tls, client),
        observer or LogObserver(),
        command="resume",
        until=until,
        allow_removals=allow_removals,
        retry_failed=retry_failed,
        frozen=frozen,
    )
    return _outcome(store)


def submit(
    source: Location,
    store: Location,
    *,
    image: str,
    method: str | None = None,
    preset: str | None = None,
    config: Location | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    reset: bool = False,
    until: str | None = None,
    allow_removals: bool = False,
    frozen: bool = False,
    dry_run: bool = False,
    **job: Any,
) -> Submission | str:
    """Start `discover` as a Kubernetes DaskJob; with `dry_run`, only return its YAML.

    `job` takes the other fields of `JobOptions`, such as `workers` and `namespace`.
    """
    checked = method or DEFAULT_METHOD  # the store may be out of this machine's reach
    values = preset_settings(checked, preset) | gather(config, settings)
    configure(checked, values, seed).check_stage(until)
    arguments = ["discover", *([f"--method={method}"] if method else [])]
    arguments += ["--reset"] if reset else []
    arguments += [f"--set={name}={value}" for name, value in values.items()]
    arguments += [f"--seed={seed}"] if seed is not None else []
    arguments += [f"--until={until}"] if until else []
    arguments += ["--allow-removals"] if allow_removals else []
    if frozen:
        refuse_method(checked)
        arguments.append("--frozen")
    target = absolute(store, "The store")
    arguments += ["--", absolute(source, "The source"), target]
    manifests = job_manifests(JobOptions(image, **job), target, arguments)
    return render(manifests) if dry_run else submit_job(manifests)


def _outcome(store: Location) -> RunStatus:
    outcome = status(store)
    for failure in outcome.failures:  # damage in something that the run had no need to read
        raise DamagedError(failure.cause, failure.unit)
    return outcome


def place_work(
    workers: int | None, scheduler: str | None, tls: Tls | None, client: Client | None
) -> Placement:
    if scheduler and client:
        raise UsageError("Both a scheduler and a client were given.", "Drop one of them.")
    if workers is None and client is None:
        scheduler = scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS")
    if not scheduler:
        return Placement(workers, client=client)
    tls = tls or Tls()
    files = (
        os.path.expanduser(path) if path else None for path in (tls.ca_file, tls.cert, tls.key)
    )
    return Placement(workers, SchedulerAddress(scheduler, *files))
