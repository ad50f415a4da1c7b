"""Starts or resumes a run, on this machine or on an existing Dask cluster."""

import os
from typing import Unpack

from findling.cluster.address import SchedulerAddress
from findling.cluster.session import Placement
from findling.pipeline.config import (
    configure,
    flatten,
    kept_settings,
    machine_settings,
    preset_settings,
    recorded_settings,
    user_settings,
)
from findling.pipeline.operations.status import RunStatus, status
from findling.pipeline.options import (
    ClusterOptions,
    DiscoverOptions,
    ResumeOptions,
    Tls,
    takes_options,
)
from findling.pipeline.progress import LogObserver
from findling.pipeline.registry import DEFAULT_METHOD, load_method
from findling.pipeline.runner.launch import launch, stored_record
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.store import Store


@takes_options
def discover(source: Location, store: Location, **options: Unpack[DiscoverOptions]) -> RunStatus:
    """Find the objects in `source`, computing only what `store` lacks.

    A new store gets the default method and settings, and an existing one keeps its own unless
    `reset` is set. `settings`, such as {"neighbours.count": 20}, override those in the TOML
    file `config`, and those the `preset`'s: "thorough" finds more small objects, and takes longer.
    The work runs on `client` or `scheduler` if given, and otherwise on this machine.
    Progress goes to the logger "findling".
    With `frozen`, new and changed images are labelled with the store's models and settings, and
    every other object stays as it is. `like` does the same with another store's models, settings,
    categories and teaching, and leaves that store untouched.
    """
    opened, given = Store.at(store), user_settings(options["config"], options["settings"])
    like = Snapshot.of(options["like"]) if options["like"] else None
    record = like.record if like else stored_record(opened)
    method = options["method"] or (record.method if record else DEFAULT_METHOD)
    with choose_placement(options).warming_up(load_method(method).warm_up) as placement:
        given = preset_settings(method, options["preset"]) | given
        kept = kept_settings(method, record, reset=options["reset"])
        if options["seed"] is not None:
            kept = {name: value for name, value in kept.items() if not name.endswith(".seed")}
        chosen = {} if placement.is_remote else machine_settings(method, kept | given)
        configuration = configure(method, chosen | kept | given, options["seed"])
        launch(
            absolute(source, "The source"),
            opened,
            configuration,
            placement,
            options["observer"] or LogObserver(),
            command="discover",
            until=options["until"],
            allow_removals=options["allow_removals"],
            frozen=options["frozen"],
            like=like,
        )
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
    with choose_placement(options).warming_up(load_method(record.method).warm_up) as placement:
        values = recorded_settings(record) | flatten(options["settings"] or {})
        launch(
            record.source if moved is None else absolute(moved, "The source"),
            opened,
            configure(record.method, values),
            placement,
            options["observer"] or LogObserver(),
            command="resume",
            until=options["until"],
            allow_removals=options["allow_removals"],
            redo=options["redo"],
            retry_failed=options["retry_failed"],
            frozen=record.frozen if options["frozen"] is None else options["frozen"],
        )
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
    tls = options["tls"] or Tls()
    files = (
        os.path.expanduser(path) if path else None for path in (tls.ca_file, tls.cert, tls.key)
    )
    return Placement(workers, SchedulerAddress(scheduler, *files))
