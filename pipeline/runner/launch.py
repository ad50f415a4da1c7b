"""Starts a run. Whatever can be refused is refused before the store is written to."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from findling.cluster.session import Placement, Session
from findling.pipeline.config import Configuration
from findling.pipeline.progress import LogObserver, Observer
from findling.pipeline.registry import load_method
from findling.pipeline.runner import frozen
from findling.pipeline.runner.run import Run
from findling.pipeline.runner.stages import discard_damaged, run_stage, run_stages
from findling.pipeline.runner.worker_check import WorkerCheck
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.ingest import catalog as catalogs
from findling.stages.protocol import Given, Stage
from findling.stages.sources.listing import Listing, list_source
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io import lease
from findling.storage_schemas.records import ImageCounts, Manifest, RunRecord
from findling.storage_schemas.store import CorruptRecordError, Store

IMAGES_PER_WORKER = 8
RECORDED_LIBRARIES = (
    *("findling", "dask", "distributed", "zarr", "numpy", "scipy", "scikit-learn", "numba"),
    *("onnxruntime", "pillow"),
)


def launch(
    source: str,
    store: Store,
    configuration: Configuration,
    placement: Placement,
    command: str,
    options: Mapping[str, Any],
    *,
    like: Snapshot | None = None,
    given: Mapping[str, Given] | None = None,
    listing: Listing | None = None,
) -> None:
    """Run `configuration` on all of `source`, or on a `listing` of part of it.

    `options` are the command's, as `options.py` declares them; any that it lacks is off.
    With `like`, the run is frozen, and its models are copied from that store.
    """
    until, redo, stages = options.get("until"), options.get("redo"), configuration.stages
    configuration.check_stage(until)
    configuration.check_stage(redo)
    if is_frozen := bool(options.get("frozen") or like):
        frozen.refuse_method(configuration.method)
    if is_frozen and any(stage.name == redo and not stage.supports_inference for stage in stages):
        raise UsageError(f"A frozen run keeps {redo} as it was learnt.", "Add --no-frozen.")
    record = _new_record(source, configuration)
    last = _last_record(store, source, configuration)
    if last:
        lease.refuse_if_held(store.files)  # before a listing that may take minutes
    # A lost record must not cost the models too.
    record.frozen = is_frozen or bool(last and not last.stages and last.frozen)
    if record.frozen:
        frozen.refuse_unusable_models(store, stages, last, like)
    listing = listing or _list(source, store, last, configuration.stage(catalogs.Catalog))
    record.base = listing.base
    for stage in stages:
        stage.check_with(stages)
    session = _session(configuration, placement, len(listing.files))
    with _holding(store, session, listing, command, connect_first=last is None) as held:
        last = _last_record(store, source, configuration)
        if record.frozen:  # again, since another run may have come between
            frozen.refuse_unusable_models(store, stages, last, like)
        observer = options.get("observer") or LogObserver()
        run = Run(store, held, session, observer, configuration, listing, record, last_record=last)
        run.retry_failed, run.given = options.get("retry_failed", False), given or {}
        if last:
            _carry_over(run, last)
        _reconcile(run, options.get("allow_removals", False))
        record.redo([redo] if redo else [])
        discard_damaged(run)
        if like:
            frozen.copy_models(like, run)
        run_stages(run, until)


def run_post_stage(
    snapshot: Snapshot,
    configuration: Configuration,
    stage: Stage,
    placement: Placement,
    observer: Observer,
) -> Manifest:
    """Run one further stage on a finished store, without going back to its source.

    `snapshot` is the store as it was when `stage` was set up. The stage joins the record, so that
    `status`, `inspect` and `verify` see it. The next `discover` or `resume` drops it from there;
    its units stay for another time, until `clean`.
    """
    store, saved, progress = Store.at(snapshot.store.url), snapshot.record, stage.planned()
    if any(f.damaged and not f.unit.startswith(stage.name) for f in saved.failures):
        raise FindlingError(f"{store.url} is damaged.", "Run `findling resume` first.")
    sources = {name: snapshot.manifest(name) for name in stage.inputs}
    inputs = {name: manifest.digest for name, manifest in sources.items()}
    record = saved.model_copy(deep=True, update={"state": "running"})
    record.stages = [*(one for one in record.stages if one.name != stage.name), progress]
    record.settings[stage.name] = asdict(stage)
    session, no_files = _session(configuration, placement, saved.images.ok), Listing(saved.base, [])
    with _holding(store, session, no_files, stage.name) as held:
        if store.record() != saved:
            raise FindlingError(f"{store.url} changed meanwhile.", "Run the command again.")
        run = Run(store, held, session, observer, configuration, no_files, record, saved)
        discard_damaged(run)
        with run.working_on(progress):
            manifest = store.find_manifest(progress)
            if manifest and manifest.inputs == inputs:
                record.stages[-1] = manifest.progress
                observer.finish(manifest.progress, reused=True)
            else:
                manifest = run_stage(run, stage, progress, inputs, sources, manifest)
        record.state = "complete"
        run.save()
    return manifest


def _session(configuration: Configuration, placement: Placement, images: int) -> Session:
    return Session(
        placement,
        configuration.worker_bytes(images),
        max_workers=configuration.max_local_workers(-(-images // IMAGES_PER_WORKER)),
        stall_seconds=configuration.run.stall_seconds,
        connect_seconds=configuration.run.connect_seconds,
    )


@contextlib.contextmanager
def _holding(
    store: Store, session: Session, listing: Listing, command: str, *, connect_first: bool = False
) -> Iterator[lease.Lease]:
    """Hold the store's lease, and close the session afterwards.

    With `connect_first`, a cluster that cannot be reached is refused before anything is written.
    """
    with session:
        if connect_first and session.placement.is_remote:
            _ = session.client  # which connects
        with lease.hold(store.files, command) as held:
            if session.placement.is_remote:
                session.check = WorkerCheck.of(held, listing)
            yield held


def _list(source: str, store: Store, last: RunRecord | None, catalog: catalogs.Catalog) -> Listing:
    """List the source. An intact catalog with the same settings knows the containers' parts."""
    is_listed = last and last.stages and last.stages[0].state == "complete"
    if last and is_listed and last.settings[catalog.name] == asdict(catalog):
        with contextlib.suppress(FindlingError):  # which the catalog stage meets and records
            manifest = store.manifest(last.stages[0])
            known = catalogs.stored_listing(store.table(manifest), store.table(manifest, "unread"))
            return list_source(source, store.url, catalog, known)
    return list_source(source, store.url, catalog)


def _carry_over(run: Run, last: RunRecord) -> None:
    """Keep what outlasts a run, and the damage that this one must mend."""
    record = run.record
    record.learnt_with, record.next_category_id = last.learnt_with, last.next_category_id
    record.redone, record.like = dict(last.redone), last.like if record.frozen else ""
    record.failures = [failure for failure in last.failures if failure.damaged]
    if last == run.store.own_record() == run.store.backup.own_record():
        run.saved = last


def _reconcile(run: Run, allow_removals: bool) -> None:
    """Put back known files that are only unreachable, and refuse a suspect loss of others."""
    store, stage = run.store, run.record.stages[0]
    with run.working_on(stage):
        holder = store if store.find_manifest(stage) else store.backup
        manifest = holder.find_manifest(stage)
    catalog = holder.table(manifest) if manifest else None
    run.listing = catalogs.with_unreachable_files(run.listing, catalog)
    is_unchanged = manifest and (manifest.inputs or {}).get("source") == run.listing.digest
    if not allow_removals and not is_unchanged:
        counts = run.last_record.images if run.last_record else ImageCounts()
        catalogs.refuse_suspect_removals(catalog, counts.ok + counts.unread, run.listing)
    run.last_catalog = store.table(manifest) if manifest else None


def _new_record(source: str, configuration: Configuration) -> RunRecord:
    versions = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
    return RunRecord(
        source=source,
        base=source,
        method=configuration.method,
        label_score=load_method(configuration.method).label_score,
        settings=configuration.settings(),
        versions=versions | {"python": platform.python_version()},
        state="running",
        images=ImageCounts(),
        stages=[stage.planned() for stage in configuration.stages],
        image_stage=next((stage.name for stage in configuration.stages if stage.reads_images), ""),
    )


def _last_record(store: Store, source: str, configuration: Configuration) -> RunRecord | None:
    """If the record and its copy are both lost, return a stand-in that has no stages."""
    try:
        return store.find_record()
    except CorruptRecordError:
        record = _new_record(source, configuration)
        manifest, record.stages = store.find_manifest(record.stages[-1]), []
        record.frozen = bool(manifest and frozen.MARK.items() <= (manifest.inputs or {}).items())
        # The models' folders are named by their settings, and are looked for in any case.
        record.learnt_with = {stage.name: stage.fingerprint for stage in configuration.stages}
        return record
