"""What the stages of one run share. The run's record is saved to the store as it changes."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from findling.cluster.session import Session
from findling.pipeline.config import Configuration
from findling.pipeline.progress import Observer
from findling.stages.protocol import Given
from findling.stages.sources.listing import Listing
from findling.storage_schemas.errors import CredentialsError, DamagedError, FindlingError
from findling.storage_schemas.io.lease import Lease
from findling.storage_schemas.records import Failure, RunRecord, StageProgress, UnitMetadata
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table

SAVE_SECONDS = 2.0


@dataclass
class Run:
    store: Store
    lease: Lease
    session: Session
    observer: Observer
    configuration: Configuration
    listing: Listing
    record: RunRecord
    saved: RunRecord | None = None
    """The record as it is in the store. A run with nothing to do leaves it untouched."""
    last_record: RunRecord | None = None
    last_catalog: Table | None = None
    retry_failed: bool = False
    given: Mapping[str, Given] = field(default_factory=dict)
    """By stage. Each of these stages is run, whether or not its inputs have changed."""
    current_unit: str = ""
    """The round or unit that a failure is reported against."""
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

    def wants_retry(self, unit: UnitMetadata) -> bool:
        """Whether to redo a stored unit: after a transient error, or on request after poison."""
        return unit.provisional or (self.retry_failed and "deadly" in unit.stats)

    @contextlib.contextmanager
    def working_on(self, stage: StageProgress) -> Iterator[None]:
        """Record in the store whatever stops the run, against this stage."""
        self.current_unit = stage.name
        try:
            yield
        except BaseException as error:
            stage.seconds_left = None
            if isinstance(error, Exception):
                stage.state = self.record.state = "failed"
                self.record.failures.append(_failure(stage.name, self.current_unit, error))
            elif self.saved is None or self.saved.state != "running":
                raise  # nothing has been computed, so a finished store stays finished
            else:
                self.record.state = "interrupted"
                stage.state = "interrupted" if stage.state == "running" else stage.state
            with contextlib.suppress(FindlingError):  # the store or the lease may be what failed
                self.save()
            if isinstance(error, CredentialsError):  # they worked at the start, so have expired
                raise FindlingError(error.cause, f"{error.remedy} Then resume.") from None
            raise


def _failure(stage: str, unit: str, error: Exception) -> Failure:
    if isinstance(error, DamagedError):
        return Failure.of_damage(error)
    if isinstance(error, FindlingError):
        return Failure(stage=stage, unit=unit, cause=error.cause, remedy=error.remedy)
    remedy = "Run `findling resume`. If it fails again, this is a fault in findling: report it."
    return Failure(stage=stage, unit=unit, cause=f"{type(error).__name__}: {error}", remedy=remedy)
