"""Runs one stage's rounds: names their units, computes the missing ones, and counts progress."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

from findling.cluster.executor import WorkerDiedError
from findling.pipeline.runner.run_context import RunContext
from findling.pipeline.runner.stored_units import StoredUnits
from findling.pipeline.runner.tasks import Job, compute_and_store
from findling.storage_schemas.errors import UnreachableError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.records import Manifest, RoundRecord, StageProgress, UnitMetadata
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, remove_unit

T = TypeVar("T")

ATTEMPTS = 3
"""For a task that meets a transient error. Storage and Dask also retry, within each attempt."""
TRANSIENT_ERRORS = (UnreachableError, WorkerDiedError)


@dataclass
class Rounds:
    run: RunContext
    progress: StageProgress
    input_digests: dict[str, str]
    previous_manifest: Manifest | None
    kept: dict[str, RoundRecord] = field(default_factory=dict)
    """The finished rounds that go into the manifest."""
    history: list[str] = field(default_factory=list)
    """The digest of every finished round."""
    scratch: set[str] = field(default_factory=set)
    """Units to delete once the stage has finished."""
    current_unit: str = ""
    """The round or unit that a failure of the stage is reported against."""

    @property
    def files(self) -> Files:
        return self.run.journal.store.files

    @property
    def folder(self) -> str:
        return stage_folder(self.progress)

    @cached_property
    def stored(self) -> StoredUnits:
        return StoredUnits(self.files, self.folder, self.previous_manifest)

    def previous(self, round_name: str) -> Table | None:
        record = self.previous_manifest.rounds.get(round_name) if self.previous_manifest else None
        return None if record is None else Table(self.files, record)

    def lineage(self) -> object:
        """Return what a unit depends on by default: the stage's inputs and all earlier rounds."""
        return [self.input_digests, self.history]

    def stem(self, round_name: str, index: int, inputs: object) -> str:
        return f"{self.folder}/{round_name}-{index:06d}-{fingerprint(inputs)}"

    def open(self, round_name: str, units: int) -> None:
        self.current_unit = round_name
        self.progress.rounds += 1
        self.progress.units_total += units

    def count(self, metadata: UnitMetadata) -> None:
        self.progress.units_done += 1
        self.progress.core_seconds += metadata.seconds
        self.run.journal.count_files(metadata)

    def close(
        self, round_name: str, units: list[UnitMetadata], span: int, *, keep: bool = True
    ) -> Table:
        record = RoundRecord(span=span, units=units)
        self.history.append(record.digest)
        if keep:
            self.kept[round_name] = record
        return Table(self.files, record)

    def mark_scratch(self, stems: Iterable[str], units: Iterable[UnitMetadata] = ()) -> None:
        """Mark for deletion these new units, and whatever earlier runs left under these stems."""
        self.scratch.update(path for stem in stems for path in self.stored.paths(stem))
        self.scratch.update(metadata.path for metadata in units)

    def remove_scratch(self) -> None:
        concurrently(partial(remove_unit, self.files), self.scratch)

    def complete(
        self,
        round_name: str,
        compute: Callable[[T], TaskOutput],
        jobs: list[Job[T]],
        stored: list[UnitMetadata | None],
        *,
        after_death: Callable[[Job[T]], Job[T]] = lambda job: job,
        fill_in: Callable[[Job[T]], Job[T]] = lambda job: job,
    ) -> list[UnitMetadata]:
        """Open a round, run the jobs that are not `stored` or need a retry, and return all units.

        `after_death` changes a job that killed its worker, before it is tried again.
        `fill_in` completes a job as it is sent, with data too large to hold for all the jobs.
        """
        journal = self.run.journal
        self.open(round_name, len(jobs))
        done = {i: unit for i, unit in enumerate(stored) if unit and not self.run.wants_retry(unit)}
        for metadata in done.values():
            self.count(metadata)
        task = partial(compute_and_store, self.files, compute)
        waiting = [job for job in jobs if job.index not in done]
        for attempt in range(1, ATTEMPTS + 1):
            if not waiting:
                break
            executor = self.run.session.executor
            journal.observer.advance(self.progress, round_name, len(done), len(jobs))
            failures: list[tuple[Job[T], Exception]] = []
            for job, outcome in executor.map(task, map(fill_in, waiting), journal.tick):
                if not isinstance(outcome, Exception):
                    done[job.index] = outcome
                    self.count(outcome)
                    journal.observer.advance(self.progress, round_name, len(done), len(jobs))
                    continue
                failures.append((job, outcome))
                # When most units fail, the error is not transient.
                widespread = len(failures) > max(len(done), 2 * ATTEMPTS)
                if attempt == ATTEMPTS or widespread or not isinstance(outcome, TRANSIENT_ERRORS):
                    self.current_unit = f"{round_name}-{job.index:06d}"
                    raise outcome
            waiting = [
                after_death(job) if isinstance(error, WorkerDiedError) else job
                for job, error in failures
            ]
        return [done[job.index] for job in jobs]
