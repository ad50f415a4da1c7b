"""Runs one stage's rounds: names their units, computes the missing ones, and counts progress."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

from findling.cluster.executor import WorkerDiedError
from findling.pipeline.runner.run import Run
from findling.pipeline.runner.stored_units import StoredUnits
from findling.storage_schemas.errors import UnreachableError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.records import Manifest, RoundRecord, StageProgress, UnitMetadata
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, write_unit

T = TypeVar("T")
Job = tuple[int, str, T]
"""One task of a round: its index, the stem of its unit's path, and its argument."""

ATTEMPTS = 3
"""For a task that meets a transient error. Storage and Dask also retry, within each attempt."""
TRANSIENT_ERRORS = (UnreachableError, WorkerDiedError)
REDONE = "redone"
"""Among a stage's inputs, how often `--redo` has disowned its units."""


@dataclass(frozen=True)
class Round:
    name: str
    stems: Sequence[str]
    is_scratch: bool
    done: dict[int, UnitMetadata] = field(default_factory=dict)

    @property
    def missing(self) -> list[int]:
        return [index for index in range(len(self.stems)) if index not in self.done]


@dataclass
class Rounds:
    run: Run
    progress: StageProgress
    input_digests: dict[str, str]
    input_manifests: Mapping[str, Manifest]
    previous_manifest: Manifest | None
    """What the stage may build on."""
    kept: dict[str, RoundRecord] = field(default_factory=dict)
    """The finished rounds that go into the manifest."""
    history: list[str] = field(default_factory=list)
    """The digest of every finished round."""
    scratch: set[str] = field(default_factory=set)
    """Units to delete once the stage has finished."""
    _first_report: tuple[str, int, float] = ("", 0, 0.0)
    """The running round's name, and the units that were done and the time when it began."""

    @property
    def files(self) -> Files:
        return self.run.store.files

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
        if inputs is not None and REDONE in self.input_digests:
            inputs = [inputs, self.input_digests[REDONE]]
        return f"{self.folder}/{round_name}-{index:06d}-{fingerprint(inputs)}"

    def begin(self, round_name: str, units: int) -> None:
        self.run.current_unit = round_name
        self.progress.rounds += 1
        self.progress.units_total += units

    def count(self, unit: UnitMetadata, *, is_scratch: bool = False) -> None:
        self.progress.units_done += 1
        self.progress.core_seconds += unit.seconds
        if is_scratch:
            self.scratch.add(unit.path)
        else:
            self.run.record.images.add(unit.stats)

    def report(self, round_name: str, done: int, total: int) -> None:
        """Work out the time left from the round's pace so far, and tell the observer."""
        name, done_before, started = self._first_report
        if name != round_name:
            self._first_report = (round_name, done, time.monotonic())
            self.progress.seconds_left = None
        elif done > done_before:
            pace = (time.monotonic() - started) / (done - done_before)
            self.progress.seconds_left = round((total - done) * pace, 1)
        self.run.observer.advance(self.progress, round_name, done, total)

    def close(
        self, round_name: str, units: list[UnitMetadata], span: int, *, keep: bool = True
    ) -> Table:
        record = RoundRecord(span=span, units=units)
        self.history.append(record.digest)
        self.progress.seconds_left = None
        if keep:
            self.kept[round_name] = record
        return Table(self.files, record)

    def open(self, round_name: str, stems: Sequence[str], *, scratch: bool = False) -> Round:
        """Begin a round of tasks, and take over those of its units that are stored."""
        self.begin(round_name, len(stems))
        opened = Round(round_name, stems, scratch)
        for index, unit in enumerate(concurrently(self.stored.find, stems)):
            if unit and not self.run.wants_retry(unit):
                opened.done[index] = unit
                self.count(unit, is_scratch=scratch)
        if scratch:
            self.scratch.update(path for stem in stems for path in self.stored.paths(stem))
        return opened

    def complete(
        self,
        opened: Round,
        compute: Callable[[T], TaskOutput],
        argument: Callable[[int], T],
        after_death: Callable[[T], T] = lambda item: item,
    ) -> list[UnitMetadata]:
        """Compute the missing units, and return all of them.

        `argument` is called as each task is sent, since all the arguments may not fit in memory.
        `after_death` changes the argument of a task that killed its worker, for the next attempt.
        """
        run, done, total = self.run, opened.done, len(opened.stems)
        name, task = f"{self.progress.name}-{opened.name}", partial(_store, self.files, compute)
        jobs: Iterable[Job[T]] = ((i, opened.stems[i], argument(i)) for i in opened.missing)
        for attempt in range(1, ATTEMPTS + 1):
            if len(done) == total:
                break
            run.current_unit = opened.name
            executor = run.session.executor
            self.report(opened.name, len(done), total)
            failures: list[tuple[Job[T], Exception]] = []
            for job, outcome in executor.map(name, task, jobs, run.tick, backlog=attempt == 1):
                if not isinstance(outcome, Exception):
                    done[job[0]] = outcome
                    self.count(outcome, is_scratch=opened.is_scratch)
                    self.report(opened.name, len(done), total)
                    continue
                failures.append((job, outcome))
                # When most units fail, the error is not transient.
                widespread = len(failures) > max(len(done), 2 * ATTEMPTS)
                if attempt == ATTEMPTS or widespread or not isinstance(outcome, TRANSIENT_ERRORS):
                    run.current_unit = f"{opened.name}-{job[0]:06d}"
                    raise outcome
            jobs = [
                (index, stem, after_death(item) if isinstance(error, WorkerDiedError) else item)
                for (index, stem, item), error in failures
            ]
        return [done[index] for index in range(total)]


def _store(files: Files, compute: Callable[[T], TaskOutput], job: Job[T]) -> UnitMetadata:
    """What a worker runs: the stage's function, then the writing of its result."""
    (_, stem, item), started = job, time.perf_counter()
    return write_unit(files, stem, compute(item), started)
