"""Starts a run. All that can be refused is refused before the store is touched."""

import contextlib
import importlib.metadata
import platform

from findling.cluster.session import Placement, Session
from findling.pipeline.config import Configuration
from findling.pipeline.progress import Observer
from findling.pipeline.runner.frozen import refuse_unusable_models
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.rounds import Surroundings
from findling.pipeline.runner.stages import discard_damaged, identities, planned, run_stages
from findling.pipeline.runner.worker_check import WorkerCheck, code_digest
from findling.stages.catalog import refuse_doubtful_removals
from findling.stages.listing import Listing, list_source, locate
from findling.storage_schemas import lease
from findling.storage_schemas.records import ImageCounts, RunRecord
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
    is_new = stored_record(store) is None
    if not is_new:
        lease.refuse_if_held(store.files)  # before a listing that may take minutes
    if frozen:
        _check_frozen(store, configuration)
    listing = listing or list_source(source, store.url)
    progress = [planned(stage) for stage in configuration.stages]
    for stage in configuration.stages:
        stage.check_with(configuration.stages)
    with new_session(placement, configuration, len(listing.files)) as session:
        if is_new:
            session.connect()
        with lease.hold(store.files, command) as held:
            saved = stored_record(store)
            if frozen:  # again, since another run may have come between
                _check_frozen(store, configuration)
            catalog = store.find_manifest(progress[0])
            if not allow_removals and not (
                catalog and catalog.inputs == {"source": listing.digest}
            ):
                previous = store.table(catalog) if catalog else None
                refuse_doubtful_removals(previous, saved.images.ok if saved else 0, listing)
            if saved:
                discard_damaged(store, saved.failures)
            record = RunRecord(
                source=source,
                base=listing.base,
                method=configuration.method,
                label_score=configuration.recipe.label_score,
                settings=configuration.settings(),
                versions=_versions(),
                state="running",
                images=ImageCounts(),
                stages=progress,
                frozen=frozen,
                learnt_with=saved.learnt_with if saved else {},
            )
            journal = Journal(store, held, observer, record, saved)
            run = surroundings(journal, session, configuration, listing, retry_failed)
            run_stages(run, configuration.stages, until)


def new_session(placement: Placement, configuration: Configuration, images: int) -> Session:
    return Session(
        placement,
        configuration.worker_bytes(images),
        most_workers=configuration.most_local_workers(-(-images // IMAGES_PER_WORKER)),
        stall_seconds=configuration.run.stall_seconds,
        connect_seconds=configuration.run.connect_seconds,
    )


def surroundings(
    journal: Journal,
    session: Session,
    configuration: Configuration,
    listing: Listing,
    retry_failed: bool,
) -> Surroundings:
    if session.placement.is_remote:
        session.check = _worker_check(journal.lease, listing)
    limits, run = configuration.limits, configuration.run
    return Surroundings(
        journal, session, listing, limits, run.read_seconds, retry_failed, run.resident_share
    )


def _check_frozen(store: Store, configuration: Configuration) -> None:
    stages = configuration.stages
    refuse_unusable_models(store, stages, [*map(planned, stages)], identities(stages))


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
