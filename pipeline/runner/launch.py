"""Starts a run. Whatever can be refused is refused before the store is written to."""

import contextlib
import importlib.metadata
import platform

from findling.cluster.session import Placement
from findling.pipeline.config import Configuration
from findling.pipeline.progress import Observer
from findling.pipeline.registry import load_method
from findling.pipeline.runner.frozen import refuse_method, refuse_unusable_models, was_frozen
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.run_context import LastRun, RunContext, session_and_lease
from findling.pipeline.runner.stages import discard_damaged, identities, planned, run_stages
from findling.stages.ingest.catalog import refuse_suspect_removals, with_unreachable_files
from findling.stages.sources.listing import Listing, list_source
from findling.storage_schemas.io import lease
from findling.storage_schemas.records import ImageCounts, RunRecord, StageProgress
from findling.storage_schemas.store import CorruptRecordError, Store

RECORDED_LIBRARIES = (
    *("findling", "dask", "distributed", "zarr", "numpy", "scipy", "scikit-learn", "numba"),
    *("onnxruntime", "pillow"),
)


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
    with session_and_lease(
        store,
        configuration,
        placement,
        listing,
        images=len(listing.files),
        command=command,
        connect_first=saved is None,
    ) as (session, held):
        saved = _last_record(store, source, configuration)
        if frozen:  # again, since another run may have come between
            _check_frozen(store, configuration, saved)
        listing, last = _reconcile(listing, store, saved, progress[0], allow_removals)
        record = _new_record(source, listing.base, configuration, progress)
        record.frozen = frozen
        if saved:  # discard what the last run found damaged, and carry its lasting fields over
            discard_damaged(store, saved.failures)
            record.learnt_with = saved.learnt_with
            record.next_category_id = saved.next_category_id
        is_intact = saved == store.own_record() == store.backup.own_record()
        journal = Journal(store, held, observer, record, saved if is_intact else None)
        run = RunContext(journal, session, configuration, listing, last, retry_failed)
        run_stages(run, configuration.stages, until)


def _reconcile(
    listing: Listing,
    store: Store,
    saved: RunRecord | None,
    catalog_stage: StageProgress,
    allow_removals: bool,
) -> tuple[Listing, LastRun]:
    """Refuse a suspect loss of files, and put back known files that are only unreachable."""
    holder = store if store.find_manifest(catalog_stage) else store.backup
    manifest = holder.find_manifest(catalog_stage)
    catalog = holder.table(manifest) if manifest else None
    is_unchanged = manifest and manifest.inputs == {"source": listing.digest}
    if not allow_removals and not is_unchanged:
        refuse_suspect_removals(catalog, saved.images.ok if saved else 0, listing)
    last = LastRun(store, saved, store.table(manifest) if manifest else None)
    return with_unreachable_files(listing, catalog), last


def _new_record(
    source: str, base: str, configuration: Configuration, stages: list[StageProgress]
) -> RunRecord:
    versions = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
    return RunRecord(
        source=source,
        base=base,
        method=configuration.method,
        label_score=load_method(configuration.method).label_score,
        settings=configuration.settings(),
        versions=versions | {"python": platform.python_version()},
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


def _check_frozen(store: Store, configuration: Configuration, saved: RunRecord | None) -> None:
    stages = configuration.stages
    refuse_method(configuration.method)
    refuse_unusable_models(store, stages, [*map(planned, stages)], identities(stages), saved)


def stored_record(store: Store) -> RunRecord | None:
    with contextlib.suppress(CorruptRecordError):  # this run writes it anew
        return store.find_record()
    return None
