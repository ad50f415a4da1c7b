"""What the stages of one run share, and how a run acquires its cluster and its lease."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from findling.cluster.session import Placement, Session
from findling.pipeline.config import Configuration
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.worker_check import WorkerCheck, code_digest
from findling.stages.sources.listing import Listing, locate
from findling.storage_schemas.io import lease
from findling.storage_schemas.records import RunRecord, UnitMetadata
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table

IMAGES_PER_WORKER = 8


@dataclass(frozen=True)
class LastRun:
    """What the store knew about its files before this run."""

    store: Store
    record: RunRecord | None = None
    catalog: Table | None = None

    def images(self) -> Table | None:
        """Return the table with `IMAGE_ARRAYS`. It is valid until this run replaces them."""
        for stage in self.record.stages if self.record else ():
            if self.record and stage.name == self.record.image_stage:
                manifest = self.store.find_manifest(stage)
                return self.store.table(manifest, "images") if manifest else None
        return None


@dataclass(frozen=True)
class RunContext:
    journal: Journal
    session: Session
    configuration: Configuration
    listing: Listing
    last: LastRun
    retry_failed: bool = False

    def wants_retry(self, unit: UnitMetadata) -> bool:
        """Whether to redo a stored unit: after a transient error, or on request after poison."""
        return unit.provisional or (self.retry_failed and "deadly" in unit.stats)


@contextlib.contextmanager
def session_and_lease(
    store: Store,
    configuration: Configuration,
    placement: Placement,
    listing: Listing,
    *,
    images: int,
    command: str,
    connect_first: bool = False,
) -> Iterator[tuple[Session, lease.Lease]]:
    """Hold the store's lease, and a session that is sized for `images`.

    With `connect_first`, a cluster that cannot be reached is refused before anything is written.
    """
    with Session(
        placement,
        configuration.worker_bytes(images),
        max_workers=configuration.max_local_workers(-(-images // IMAGES_PER_WORKER)),
        stall_seconds=configuration.run.stall_seconds,
        connect_seconds=configuration.run.connect_seconds,
    ) as session:
        if connect_first:
            session.connect()
        with lease.hold(store.files, command) as held:
            if placement.is_remote:
                session.check = _worker_check(held, listing)
            yield session, held


def _worker_check(held: lease.Lease, listing: Listing) -> WorkerCheck:
    spread = listing.files[:: -(-len(listing.files) // 4) or 1]
    samples = tuple(locate(listing.base, file.key) for file in spread)
    return WorkerCheck(code_digest(), held.files, held.key, held.holder.token, samples)
