"""Plays one stage's rounds against the store: computes what is missing, and reuses the rest."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from findling.cluster.executor import WorkerDiedError
from findling.cluster.session import Session
from findling.pipeline.file_statuses import troubled_images
from findling.pipeline.runner import frozen
from findling.pipeline.runner.each_image import compute_each, digests_for
from findling.pipeline.runner.isolation import isolate
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.lanes import Team
from findling.pipeline.runner.parts import MOST_BLOCKS, parts_of, read_or_join
from findling.pipeline.runner.stored_units import StoredUnits
from findling.pipeline.runner.tasks import Job, SteppedIteration, compute_and_store, ignore_unit
from findling.stages.catalog import Catalog, catalogued
from findling.stages.listing import ListedFile, Listing
from findling.stages.protocol import Describer, Iteration, Sweep
from findling.stages.reading import BlockReader, ImageBlock
from findling.storage_schemas.arrays import BLOCK_IMAGES, HASHES, KEY
from findling.storage_schemas.errors import FindlingError, UnreachableError, UsageError
from findling.storage_schemas.files import Files, concurrently
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.records import Manifest, Receipt, RoundRecord, StageProgress
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Piece, Unit, remove_unit, write_unit

T = TypeVar("T")

ATTEMPTS = 3
"""For a unit whose storage or worker went away; each attempt has retries of its own below."""
SWEEP_ATTEMPTS = 8
"""From one checkpoint. Any of many workers that goes costs one."""
CHECKPOINT_SECONDS = 20.0
MOST_TASKS_AHEAD = 4000

_PASSING = (UnreachableError, WorkerDiedError)


@dataclass(frozen=True)
class Surroundings:
    """What all the stages of one run share."""

    journal: Journal
    session: Session
    listing: Listing
    limits: Catalog
    read_seconds: float
    retry_failed: bool
    resident_share: float

    def wants_retry(self, unit: Receipt) -> bool:
        return unit.provisional or (self.retry_failed and "deadly" in unit.stats)


@dataclass
class StageWork:
    """Implements `Work`."""

    run: Surroundings
    progress: StageProgress
    input_manifests: Mapping[str, Manifest]
    input_digests: dict[str, str]
    previous_manifest: Manifest | None
    rounds: dict[str, RoundRecord] = field(default_factory=dict)
    unit_at_work: str = ""
    """What to blame if the stage fails now."""
    _history: list[str] = field(default_factory=list)
    _scratch: set[str] = field(default_factory=set)

    @property
    def listing(self) -> Listing:
        return self.run.listing

    @property
    def images(self) -> Table:
        reader = next(name for name, one in self.input_manifests.items() if "images" in one.rounds)
        return self.table(reader, "images")

    @property
    def frozen(self) -> bool:
        return self.run.journal.record.frozen

    @property
    def label_score(self) -> float:
        return self.run.journal.record.label_score

    def table(self, stage: str, round_name: str | None = None) -> Table:
        return self.run.journal.store.table(self.input_manifests[stage], round_name)

    def settings(self, stage: str) -> Mapping[str, Any]:
        return self.run.journal.record.settings[stage]

    def previous(self, round_name: str) -> Table | None:
        record = self.previous_manifest.rounds.get(round_name) if self.previous_manifest else None
        return None if record is None else Table(self._files, record)

    def map(
        self,
        round_name: str,
        compute: Callable[[T], Piece],
        units: Sequence[T],
        *,
        span: int = 0,
        depends_on: Callable[[T], object] | None = None,
        scratch: bool = False,
    ) -> Table:
        lineage = self._lineage()
        jobs = [
            Job(i, self._stem(round_name, i, depends_on(unit) if depends_on else lineage), unit)
            for i, unit in enumerate(units)
        ]
        stored = self._stored.find_all(job.stem for job in jobs)
        receipts = self._complete(round_name, compute, jobs, stored, lambda job: job)
        if scratch:
            self._scratch.update(receipt.path for receipt in receipts)
            self._scratch.update(path for job in jobs for path in self._stored.paths(job.stem))
        return self._close_round(round_name, receipts, span, keep=not scratch)

    def once(
        self, round_name: str, compute: Callable[[], Piece], *, scratch: bool = False
    ) -> Table:
        return self.map(round_name, partial(ignore_unit, compute), [None], scratch=scratch)

    def map_each_image(
        self, round_name: str, compute: Callable[[range], Piece], *, span: int
    ) -> Table:
        images, earlier = self.images, self.previous(round_name) if self.frozen else None
        rounds = [done for one in self.input_manifests.values() for done in one.rounds.values()]
        models = [done.digest for done in rounds if not done.span] + self._history

        def sources(ids: range) -> object:
            return [ids.start, ids.stop, models, [digests_for(done, ids) for done in rounds]]

        task = partial(compute_each, compute, images, earlier)
        units = spans(images.rows(HASHES), span)
        return self.map(round_name, task, units, span=span, depends_on=sources)

    def keep(self, round_name: str) -> Table:
        earlier = self.previous(round_name)
        if earlier is None or not all(self._stored.has(unit) for unit in earlier.record.units):
            raise frozen.lost_model(self.progress.name)
        self.input_digests |= frozen.MARK
        self._open_round(round_name, len(earlier))
        for receipt in earlier.record.units:
            self._count(receipt)
        return self._close_round(round_name, earlier.record.units, earlier.span)

    def revise(self, round_name: str, compute: Callable[[Unit | None], Piece]) -> Table:
        """Each revision has the next index. One that a cut run left behind is taken up if its
        inputs are these, and is otherwise built on only when the manifest is lost.
        """
        finished = self.previous(round_name)
        published = finished[0].receipt if finished else None
        prefix = f"{stage_folder(self.progress)}/{round_name}-"
        stems = [stem for stem in self._stored.stems if stem.startswith(prefix)]
        newest = next(filter(None, map(self._stored.find, reversed(stems))), None)
        last = max((unit.index for unit in (newest, published) if unit), default=-1)
        is_done = newest and newest.path.startswith(self._stem(round_name, last, self._lineage()))
        parent = published or newest
        stem = self._stem(round_name, last + 1, self._lineage())
        jobs = [Job(0, stem, Unit(self._files, parent) if parent else None)]
        stored = [newest if is_done else None]
        receipts = self._complete(round_name, compute, jobs, stored, lambda job: job)
        return self._close_round(round_name, receipts, 0)

    def map_images(self, describer: Describer) -> Table:
        catalog = self.table(Catalog.name)
        limits, files_of = asdict(self.run.limits), lru_cache(1)(lambda i: catalogued(catalog[i]))

        def files_in(block: int) -> tuple[ListedFile, ...]:
            unit, row = divmod(block * BLOCK_IMAGES, catalog.span)
            return tuple(files_of(unit)[row : row + BLOCK_IMAGES])

        blocks = range(-(-catalog.rows(KEY) // BLOCK_IMAGES))
        stems = [self._stem("images", i, [files_in(i), limits]) for i in blocks]
        stored = self._stored.find_all(stems)
        previous = self.previous("images") or ()
        earlier = dict(enumerate(previous)) | {
            i: Unit(self._files, receipt) for i, receipt in enumerate(stored) if receipt
        }
        jobs = [Job(i, stem, ImageBlock(i, (), earlier.get(i))) for i, stem in enumerate(stems)]
        reader = BlockReader(describer, self.listing.base, self.run.limits, self.run.read_seconds)

        def with_files(job: Job[ImageBlock]) -> Job[ImageBlock]:
            return replace(job, unit=replace(job.unit, files=files_in(job.index)))

        def mark_killers(job: Job[ImageBlock]) -> Job[ImageBlock]:
            executor = self.run.session.executor
            return replace(job, unit=isolate(executor, reader, job.unit, self.run.journal.tick))

        missing = [job for job, receipt in zip(jobs, stored, strict=True) if receipt is None]
        parts: dict[int, list[Unit]] = {}
        if previous and 0 < len(missing) <= MOST_BLOCKS:
            parts = self._read_parts(reader, [with_files(job) for job in missing], mark_killers)
        read = partial(read_or_join, reader, parts)
        receipts = self._complete("images", read, jobs, stored, mark_killers, with_files)
        images = self._close_round("images", receipts, BLOCK_IMAGES)
        _refuse_mass_failure(catalog, images)
        return images

    def _read_parts(
        self,
        reader: BlockReader,
        blocks: list[Job[ImageBlock]],
        after_death: Callable[[Job[ImageBlock]], Job[ImageBlock]],
    ) -> dict[int, list[Unit]]:
        jobs: list[Job[ImageBlock]] = []
        for block in blocks:
            for first, part in parts_of(block.unit).items():
                jobs.append(Job(len(jobs), self._stem("parts", first, block.stem), part))
        record = self.run.journal.record
        counts, stored = record.images.model_copy(), self._stored.find_all(j.stem for j in jobs)
        receipts = self._complete("parts", reader, jobs, stored, after_death)
        record.images = counts  # the whole blocks count their files
        parts: dict[int, list[Unit]] = {}
        for job, receipt in zip(jobs, receipts, strict=True):
            self._scratch.update([receipt.path, *self._stored.paths(job.stem)])
            parts.setdefault(job.unit.index, []).append(Unit(self._files, receipt))
        return parts

    def put(self, round_name: str, pieces: Iterable[Piece], *, span: int = 0) -> Table:
        self._open_round(round_name, 0)
        receipts = []
        for index, piece in enumerate(pieces):
            stem = self._stem(round_name, index, None)
            receipts.append(write_unit(self._files, stem, piece, time.perf_counter()))
            self.progress.units_total += 1
            self._count(receipts[-1])
        return self._close_round(round_name, receipts, span)

    def iterate(self, round_name: str, iteration: Iteration[Any, Any]) -> Table:
        self._open_round(round_name, iteration.most_rounds)
        loop = SteppedIteration(iteration, self._files)
        prefix = f"{stage_folder(self.progress)}/{round_name}-"
        inputs = f"-{fingerprint(self._lineage())}"
        stems = [s for s in self._stored.stems if s.startswith(prefix) and s.endswith(inputs)]
        self._scratch.update(path for stem in stems for path in self._stored.paths(stem))
        checkpoint = next(filter(None, map(self._stored.find, reversed(stems))), None)
        before = self.progress.model_copy()
        end = partial(loop.end, f"{prefix}{{:06d}}{inputs}")
        batch, failures = 1, 0
        while True:
            done = int(checkpoint.stats["rounds"]) if checkpoint else 0
            finished = checkpoint is not None and checkpoint.stats["finished"]
            total = done if finished else iteration.most_rounds
            self.progress.units_done = before.units_done + done
            self.progress.units_total = before.units_total - iteration.most_rounds + total
            self.progress.core_seconds = before.core_seconds + (
                checkpoint.seconds if checkpoint else 0
            )
            self.run.journal.observer.advance(self.progress, round_name, done, total)
            if checkpoint and finished:
                self._scratch.discard(checkpoint.path)
                return self._close_round(round_name, [checkpoint], 0)
            executor, started = self.run.session.executor, time.monotonic()
            rounds = min(batch, total - done)
            begin = partial(loop.begin, checkpoint)
            try:
                latest = executor.repeat(loop, rounds, begin, end, self.run.journal.tick)
            except _PASSING:
                failures += 1
                if failures == ATTEMPTS:
                    raise
                continue
            if checkpoint:
                self.run.journal.lease.check()
                remove_unit(self._files, checkpoint.path)
            checkpoint, failures = latest, 0
            fitting = int(rounds * CHECKPOINT_SECONDS / (time.monotonic() - started))
            batch = max(1, min(fitting, MOST_TASKS_AHEAD // (iteration.blocks + 1)))

    def sweep(self, round_name: str, sweep: Sweep[Any], *, span: int = 0) -> Table:
        self._open_round(round_name, sweep.most_rounds)
        journal, before = self.run.journal, self.progress.model_copy()
        prefix = f"{stage_folder(self.progress)}/{round_name}"
        stem = partial(_sweep_stem, prefix, fingerprint(self._lineage()))
        team = Team(sweep, self._files, stem, self.run.resident_share)
        units = self._furthest(team, prefix)
        seconds, failures, shown, shown_at = CHECKPOINT_SECONDS, 0, -1, 0.0

        def show(rounds: int, total: int = sweep.most_rounds) -> None:
            nonlocal shown, shown_at
            self.progress.units_done = before.units_done + rounds
            self.progress.units_total = before.units_total - sweep.most_rounds + total
            if (rounds, total) != (shown, sweep.most_rounds):
                shown, shown_at = rounds, time.monotonic()
                journal.observer.advance(self.progress, round_name, rounds, total)

        def tick(done: int, more: int) -> None:
            show(done + more)
            journal.tick()

        while True:
            done = int(units[0].stats["rounds"]) if units else 0
            self.progress.core_seconds = before.core_seconds + sum(unit.seconds for unit in units)
            if units and units[0].stats["finished"]:
                show(done, done)
                return self._close_round(round_name, units, span)
            show(done)
            executor, left = self.run.session.executor, sweep.most_rounds - done
            try:
                lanes = executor.lockstep(team, units or None, left, seconds, partial(tick, done))
            except _PASSING:
                failures += 1
                if failures == SWEEP_ATTEMPTS:
                    raise
                continue
            journal.lease.check()
            concurrently(partial(remove_unit, self._files), [unit.path for unit in units])
            units, failures = [unit for lane in lanes for unit in lane], 0
            if shown > done:  # a checkpoint that takes over a second comes that much less often
                seconds = CHECKPOINT_SECONDS * max(1, time.monotonic() - shown_at)

    def _furthest(self, team: Team, prefix: str) -> list[Receipt]:
        """Return a sweep's result, or else its last whole checkpoint, or else nothing."""
        pattern = re.compile(rf"{prefix}_(\d+)-")
        checkpoints = [found for stem in self._stored.stems if (found := pattern.match(stem))]
        self._scratch.update(p for found in checkpoints for p in self._stored.paths(found.string))
        for rounds in (None, *sorted({int(found[1]) for found in checkpoints}, reverse=True)):
            units = self._stored.find_all(team.stem(i, rounds) for i in range(team.blocks))
            if all(units):
                return list(filter(None, units))
        return []

    def remove_scratch(self) -> None:
        concurrently(partial(remove_unit, self._files), self._scratch)

    @property
    def _files(self) -> Files:
        return self.run.journal.store.files

    @cached_property
    def _stored(self) -> StoredUnits:
        return StoredUnits(self._files, stage_folder(self.progress), self.previous_manifest)

    def _lineage(self) -> object:
        return [self.input_digests, self._history]

    def _stem(self, round_name: str, index: int, inputs: object) -> str:
        return f"{stage_folder(self.progress)}/{round_name}-{index:06d}-{fingerprint(inputs)}"

    def _open_round(self, round_name: str, units: int) -> None:
        self.unit_at_work = round_name
        self.progress.rounds += 1
        self.progress.units_total += units

    def _close_round(
        self, round_name: str, receipts: list[Receipt], span: int, *, keep: bool = True
    ) -> Table:
        record = RoundRecord(span=span, units=receipts)
        self._history.append(record.digest)
        if keep:
            self.rounds[round_name] = record
        return Table(self._files, record)

    def _count(self, receipt: Receipt) -> None:
        self.progress.units_done += 1
        self.progress.core_seconds += receipt.seconds
        self.run.journal.count_files(receipt)

    def _complete(
        self,
        round_name: str,
        compute: Callable[[T], Piece],
        jobs: list[Job[T]],
        stored: list[Receipt | None],
        after_death: Callable[[Job[T]], Job[T]],
        fill_in: Callable[[Job[T]], Job[T]] = lambda job: job,
    ) -> list[Receipt]:
        """Return every job's receipt, running those that have none or only a provisional one.

        `fill_in` adds to a job, as it is sent, what would be too much to hold for all of them.
        """
        journal = self.run.journal
        self._open_round(round_name, len(jobs))
        done = {i: unit for i, unit in enumerate(stored) if unit and not self.run.wants_retry(unit)}
        for receipt in done.values():
            self._count(receipt)
        task = partial(compute_and_store, self._files, compute)
        waiting = [job for job in jobs if job.index not in done]
        for attempt in range(1, ATTEMPTS + 1):
            if not waiting:
                break
            executor = self.run.session.executor
            journal.observer.advance(self.progress, round_name, len(done), len(jobs))
            setbacks: list[tuple[Job[T], Exception]] = []
            for job, outcome in executor.map(task, map(fill_in, waiting), journal.tick):
                if not isinstance(outcome, Exception):
                    done[job.index] = outcome
                    self._count(outcome)
                    journal.observer.advance(self.progress, round_name, len(done), len(jobs))
                    continue
                setbacks.append((job, outcome))
                # When most units fail, the trouble is not passing.
                widespread = len(setbacks) > max(len(done), 2 * ATTEMPTS)
                if attempt == ATTEMPTS or widespread or not isinstance(outcome, _PASSING):
                    self.unit_at_work = f"{round_name}-{job.index:06d}"
                    raise outcome
            waiting = [
                after_death(job) if isinstance(error, WorkerDiedError) else job
                for job, error in setbacks
            ]
        return [done[job.index] for job in jobs]


def _sweep_stem(prefix: str, inputs: str, index: int, rounds: int | None) -> str:
    return f"{prefix}{'' if rounds is None else f'_{rounds}'}-{index:06d}-{inputs}"


def _refuse_mass_failure(catalog: Table, images: Table) -> None:
    read, passing = int(images.total("ok")), int(images.total("passing_failures"))
    if read and passing <= read:
        return
    first = next(troubled_images(catalog, images), None)
    example = f" For one, {first.key}: {first.reason}." if first else ""
    if passing:
        raise FindlingError(
            f"{passing} files could not be read, and only {read} could.{example}",
            "Check the source and its permissions, then run `findling resume`.",
        )
    raise UsageError(f"No file in the source is a usable image.{example}", "Check the source.")
