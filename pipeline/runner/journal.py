"""Saves the run's record to the store as it changes, for as long as the lease is held."""

import time
from dataclasses import dataclass

from findling.pipeline.progress import Observer
from findling.storage_schemas.io.lease import Lease
from findling.storage_schemas.records import RunRecord, UnitMetadata
from findling.storage_schemas.store import Store

SAVE_SECONDS = 2.0


@dataclass
class Journal:
    store: Store
    lease: Lease
    observer: Observer
    record: RunRecord
    saved: RunRecord | None
    """The record as it is in the store. A run with nothing to do leaves it untouched."""
    _saved_at: float = 0.0

    def save(self, *, only_progress: bool = False) -> None:
        self.lease.check()
        if self.record != self.saved:
            self.store.write_record(self.record, only_progress=only_progress)
            self.saved = self.record.model_copy(deep=True)
            self._saved_at = time.monotonic()

    def tick(self) -> None:
        self.lease.check()
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save(only_progress=True)

    def count_files(self, metadata: UnitMetadata) -> None:
        counts = self.record.images
        counts.listed += int(metadata.stats.get("listed", 0))
        counts.skipped += int(metadata.stats.get("skipped", 0))
        counts.failed += int(metadata.stats.get("failed", 0))
        counts.ok = counts.listed - counts.skipped - counts.failed
