"""Starts a run. All that can be refused is refused before the store is touched."""

import contextlib
import importlib.metadata
import platform

from findling.cluster.session import Placement, Session
from findling.pipeline.config import Configuration
from findling.pipeline.progress import Observer
from findling.pipeline.registry import load_method
from findling.pipeline.runner.frozen import refuse_method, refuse_unusable_models, was_frozen
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.run_context import LastRun
from findling.pipeline.runner.rounds import RunContext
from findling.pipeline.runner.stages import discard_damaged, identities, planned, run_stages
from findling.pipeline.runner.worker_check import WorkerCheck, code_digest
from findling.stages.ingest.catalog import refuse_suspect_removals, with_unreachable_files
from findling.stages.sources.listing import Listing, list_source, locate
from findling.storage_schemas.io import lease
from findling.storage_schemas.records import ImageCounts, RunRecord, StageProgress
from findling.storage_schemas.store import CorruptRecordError, Store

RECORDED_LIBRARIES = (
    *("findling", "dask", "distributed", "zarr", "numpy", "scipy", "scikit-learn", "numba"),
    *("onnxruntime", "pillow"),
)
IMAGES_PER_WORKER = 8


def launch(
    source: str,
    store: Store,
    configuration: Configuration,
    placement: Placement,
    observer: Observer,
    *,
    command: str,
    until: str | None = None,
    allow_removals: bool = False,
    retry_failed: bool = False,
    frozen: bool = False,
    listing: Listing | None = None,
) -> None:
    """Run `configuration` on all of `source`, or on a `listing` of part of it."""
    configuration.check_stage(until)
    progress = [planned(stage) for stage in configuration.stages]
    saved = _last_record(store, source, configuration)
    if saved:
        lease.refuse_if_held(store.files)  # before a listing that may take minutes
    if saved and not saved.stages:
        frozen = frozen or saved.frozen  # a lost record must not cost the models too
    if frozen:
        _check_frozen(store, configuration, saved)
    listing = listing or list_source(source, store.url)
    for stage in configuration.stages:
        stage.check_with(configuration.stages)
    with new_session(placement, configuration, len(listing.files)) as session:
        if saved is None:
            session.connect()
        with lease.hold(store.files, command) as held:
            saved = _last_record(store, source, configuration)
            if frozen:  # again, since another run may have come between
                _check_frozen(store, configuration, saved)
            holder = store if store.find_manifest(progress[0]) else store.backup
            catalog = holder.find_manifest(progress[0])
            previous = holder.table(catalog) if catalog else None
            unchanged = catalog and catalog.inputs == {"source": listing.digest}
            if not allow_removals and not unchanged:
                refuse_suspect_removals(previous, saved.images.ok if saved else 0, listing)
            listing = with_unreachable_files(listing, previous)
            if saved:
                discard_damaged(store, saved.failures)
            record = _new_record(source, listing.base, configuration, progress)
            record.frozen = frozen
            if saved:
                record.learnt_with = saved.learnt_with
                record.next_category_id = saved.next_category_id
            is_sound = saved == store.own_record() == store.backup.own_record()
            journal = Journal(store, held, observer, record, saved if is_sound else None)
            last = LastRun(store, saved, store.table(catalog) if catalog else None)
            run = surroundings(journal, session, configuration, listing, retry_failed, last)
            run_stages(run, configuration.stages, until)


def _new_record(
    source: str, base: str, configuration: Configuration, stages: list[StageProgress]
) -> RunRecord:
    return RunRecord(
        source=source,
        base=base,
        method=configuration.method,
        label_score=load_method(configuration.method).label_score,
        settings=configuration.settings(),
        versions=_versions(),
        state="running",
        images=ImageCounts(),
        stages=stages,
        image_stage=next((stage.name for stage in configuration.stages if stage.reads_images), ""),
    )


def _last_record(store: Store, source: str, configuration: Configuration) -> RunRecord | None:
    """If the record and its copy are both lost, return a stand-in that has no stages."""
    try:
        return store.find_record()
    except CorruptRecordError:
        record = _new_record(source, source, configuration, [])
        record.frozen = was_frozen(store, planned(configuration.stages[-1]))
        # The models' folders are named by their settings, and are looked for in any case.
        record.learnt_with = identities(configuration.stages)
        return record


def new_session(placement: Placement, configuration: Configuration, images: int) -> Session:
    return Session(
        placement,
        configuration.worker_bytes(images),
        max_workers=configuration.max_local_workers(-(-images // IMAGES_PER_WORKER)),
        stall_seconds=configuration.run.stall_seconds,
        connect_seconds=configuration.run.connect_seconds,
    )


def surroundings(
    journal: Journal,
    session: Session,
    configuration: Configuration,
    listing: Listing,
    retry_failed: bool,
    last: LastRun,
) -> RunContext:
    if session.placement.is_remote:
        session.check = _worker_check(journal.lease, listing)
    limits, run = configuration.limits, configuration.run
    return RunContext(
        journal, session, listing, limits, run.read_seconds, retry_failed, run.resident_share, last
    )


def _check_frozen(store: Store, configuration: Configuration, saved: RunRecord | None) -> None:
    stages = configuration.stages
    refuse_method(configuration.method)
    refuse_unusable_models(store, stages, [*map(planned, stages)], identities(stages), saved)


def stored_record(store: Store) -> RunRecord | None:
    with contextlib.suppress(CorruptRecordError):  # this run writes it anew
        return store.find_record()
    return None


def _versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
    return versions | {"python": platform.python_version()}


def _worker_check(held: lease.Lease, listing: Listing) -> WorkerCheck:
    spread = listing.files[:: -(-len(listing.files) // 4) or 1]
    samples = tuple(locate(listing.base, file.key) for file in spread)
    return WorkerCheck(code_digest(), held.files, held.key, held.holder.token, samples)
