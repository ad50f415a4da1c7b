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
    machine_settings,
    preset_settings,
    recorded,
)
from findling.pipeline.progress import LogObserver, Observer
from findling.pipeline.runner.frozen import frozen_record, refuse_method
from findling.pipeline.runner.launch import launch, stored_record
from findling.pipeline.status import RunStatus, status
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.locations import Location, absolute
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
    method: str = "lod",
    preset: str = "default",
    config: Location | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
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

    `settings`, such as {"neighbours.count": 20}, override those in the TOML file `config`, and
    those the `preset`'s: "thorough" finds more small objects, and takes longer.
    The work runs on `client` or `scheduler` if given, and otherwise on this machine.
    Progress goes to the logger "findling".
    With `frozen`, new and changed images are labelled with the store's models and settings, and
    every other object stays as it is.
    """
    opened, values = Store.at(store), preset_settings(method, preset) | gather(config, settings)
    configure(method, values, seed)  # bad settings are refused before the store is asked
    placement = place_work(workers, scheduler, tls, client)
    values = (
        machine_settings(method, stored_record(opened), is_local=not placement.is_remote) | values
    )
    configuration = configure(method, values, seed)
    if frozen:
        record = frozen_record(opened, method)
        seeds = {name: seed for name in recorded(record) if name.endswith(".seed")}
        values = recorded(record) | (seeds if seed is not None else {}) | values
        configuration = configure(method, values)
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
    method: str = "lod",
    preset: str = "default",
    config: Location | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    until: str | None = None,
    allow_removals: bool = False,
    frozen: bool = False,
    dry_run: bool = False,
    **job: Any,
) -> Submission | str:
    """Start `discover` as a Kubernetes DaskJob; with `dry_run`, only return its YAML.

    `job` takes the other fields of `JobOptions`, such as `workers` and `namespace`.
    """
    values = preset_settings(method, preset) | gather(config, settings)
    configure(method, values, seed).check_stage(until)
    arguments = ["discover", f"--method={method}"]
    arguments += [f"--set={name}={value}" for name, value in values.items()]
    arguments += [f"--seed={seed}"] if seed is not None else []
    arguments += [f"--until={until}"] if until else []
    arguments += ["--allow-removals"] if allow_removals else []
    if frozen:
        refuse_method(method)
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
