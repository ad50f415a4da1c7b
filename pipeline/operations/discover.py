"""Starts or resumes a run, on this machine or on an existing Dask cluster."""

import os
from dataclasses import astuple
from typing import Unpack

from findling.cluster.address import SchedulerAddress
from findling.cluster.session import Placement
from findling.pipeline import config
from findling.pipeline.operations.status import RunStatus, status
from findling.pipeline.options import (
    ClusterOptions,
    DiscoverOptions,
    ResumeOptions,
    Tls,
    takes_options,
)
from findling.pipeline.registry import DEFAULT_METHOD, load_method
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.store import CorruptRecordError, Store


@takes_options
def discover(source: Location, store: Location, **options: Unpack[DiscoverOptions]) -> RunStatus:
    """Find the objects in `source`, computing only what `store` lacks.

    A new store gets the default method and settings, and an existing one keeps its own unless
    `reset` is set. `settings`, such as {"neighbours.count": 20}, override those in the TOML
    file `config`, and those the `preset`'s: "thorough" for lod, or "dinov2" for context.
    The work runs on `client` or `scheduler` if given, and otherwise on this machine.
    Progress goes to the logger "findling".
    With `frozen`, new and changed images are labelled with the store's models and settings, and
    every other object stays as it is. `like` does the same with another store's models, settings,
    categories and teaching, and leaves that store untouched.
    """
    opened, given = Store.at(store), config.user_settings(options["config"], options["settings"])
    like = Snapshot.of(options["like"]) if options["like"] else None
    try:
        record = like.record if like else opened.find_record()
    except CorruptRecordError:  # this run writes it anew
        record = None
    method = options["method"] or (record.method if record else DEFAULT_METHOD)
    with choose_placement(options).warming_up(load_method(method).warm_up) as placement:
        given = config.preset_settings(method, options["preset"]) | given
        kept = config.kept_settings(method, record, reset=options["reset"])
        if options["seed"] is not None:
            kept = {name: value for name, value in kept.items() if not name.endswith(".seed")}
        chosen = {} if placement.is_remote else config.machine_settings(method, kept | given)
        configuration = config.configure(method, chosen | kept | given, options["seed"])
        source_url = absolute(source, "The source")
        launch(source_url, opened, configuration, placement, "discover", options, like=like)
    return _final_status(store)


@takes_options
def resume(store: Location, **options: Unpack[ResumeOptions]) -> RunStatus:
    """Run `discover` again with the recorded source and settings, or with these in their place.

    With `retry_failed`, images that have killed a worker are tried again too.
    `redo` names a stage to compute again, with the later ones if its result differs.
    A frozen run stays frozen, unless `frozen` is False.
    """
    opened = Store.at(store)
    record, moved = opened.record(), options["source"]
    if options["frozen"] is None:
        options["frozen"] = record.frozen
    with choose_placement(options).warming_up(load_method(record.method).warm_up) as placement:
        values = config.recorded_settings(record) | config.flatten(options["settings"] or {})
        source = record.source if moved is None else absolute(moved, "The source")
        configuration = config.configure(record.method, values)
        launch(source, opened, configuration, placement, "resume", options)
    return _final_status(store)


def _final_status(store: Location) -> RunStatus:
    outcome = status(store)
    for failure in outcome.failures:  # damage in something that the run had no need to read
        raise DamagedError(failure.cause, failure.unit)
    return outcome


def choose_placement(options: ClusterOptions) -> Placement:
    """Use the given client or scheduler, else the environment's scheduler, else this machine."""
    workers, scheduler, client = options["workers"], options["scheduler"], options["client"]
    if scheduler and client:
        raise UsageError("Both a scheduler and a client were given.", "Drop one of them.")
    if workers is None and client is None:
        scheduler = scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS")
    if not scheduler:
        return Placement(workers, client=client)
    tls = astuple(options["tls"] or Tls())
    files = tuple(os.path.expanduser(path) if path else None for path in tls)
    return Placement(workers, SchedulerAddress(scheduler, files))
