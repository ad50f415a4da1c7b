"""Plays an `Iteration` in batches of rounds, each of which ends in a checkpoint."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from findling.pipeline.runner.rounds import ATTEMPTS, CHECKPOINT_SECONDS, TRANSIENT_ERRORS, Rounds
from findling.stages.protocol import Iteration
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit, remove_unit, write_unit

MAX_TASKS_AHEAD = 4000


def play_iteration(rounds: Rounds, round_name: str, iteration: Iteration[Any, Any]) -> Table:
    rounds.open(round_name, iteration.max_iterations)
    journal, progress, before = rounds.run.journal, rounds.progress, rounds.progress.model_copy()
    loop = SteppedIteration(iteration, rounds.files)
    prefix, inputs = f"{rounds.folder}/{round_name}-", f"-{fingerprint(rounds.lineage())}"
    stems = [s for s in rounds.stored.stems if s.startswith(prefix) and s.endswith(inputs)]
    rounds.mark_scratch(stems)
    checkpoint = next(filter(None, map(rounds.stored.find, reversed(stems))), None)
    end = partial(loop.end, f"{prefix}{{:06d}}{inputs}")
    batch, failures = 1, 0
    while True:
        done = int(checkpoint.stats["rounds"]) if checkpoint else 0
        finished = checkpoint is not None and checkpoint.stats["finished"]
        total = done if finished else iteration.max_iterations
        progress.units_done = before.units_done + done
        progress.units_total = before.units_total - iteration.max_iterations + total
        progress.core_seconds = before.core_seconds + (checkpoint.seconds if checkpoint else 0)
        journal.observer.advance(progress, round_name, done, total)
        if checkpoint and finished:
            rounds.scratch.discard(checkpoint.path)
            return rounds.close(round_name, [checkpoint], 0)
        executor, started = rounds.run.session.executor, time.monotonic()
        more, begin = min(batch, total - done), partial(loop.begin, checkpoint)
        try:
            latest = executor.repeat(loop, more, begin, end, journal.tick)
        except TRANSIENT_ERRORS:
            failures += 1
            if failures == ATTEMPTS:
                raise
            continue
        if checkpoint:
            journal.lease.check()
            remove_unit(rounds.files, checkpoint.path)
        checkpoint, failures = latest, 0
        fitting = int(more * CHECKPOINT_SECONDS / (time.monotonic() - started))
        batch = max(1, min(fitting, MAX_TASKS_AHEAD // (iteration.blocks + 1)))


@dataclass(frozen=True)
class Step:
    """An iteration's state after some rounds."""

    piece: TaskOutput
    rounds: int
    finished: bool
    seconds: float


@dataclass(frozen=True)
class SteppedIteration:
    """An iteration as the executor's loop. Rounds after the last one change nothing."""

    iteration: Iteration[Any, Any]
    files: Files

    @property
    def blocks(self) -> int:
        return self.iteration.blocks

    @property
    def block_bytes(self) -> int:
        return self.iteration.block_bytes

    def load(self, index: int) -> Any:
        return self.iteration.load(index)

    def begin(self, checkpoint: UnitMetadata | None) -> Step:
        if checkpoint is None:
            started = time.perf_counter()
            return Step(TaskOutput(self.iteration.start()), 0, False, time.perf_counter() - started)
        unit = Unit(self.files, checkpoint)
        state = {spec: unit.read(spec) for spec in self.iteration.state_arrays}
        return Step(TaskOutput(state), int(checkpoint.stats["rounds"]), False, checkpoint.seconds)

    def apply(self, block: Any, step: Step) -> tuple[Any, float]:
        started = time.perf_counter()
        partial = None if step.finished else self.iteration.apply(block, step.piece.arrays)
        return partial, time.perf_counter() - started

    def combine(self, step: Step, partials: Sequence[tuple[Any, float]]) -> Step:
        if step.finished:
            return step
        started = time.perf_counter()
        piece, converged = self.iteration.combine(step.piece.arrays, [p for p, _ in partials])
        # In the stored types, so that a round after a checkpoint is like any other.
        state = {spec: spec.conform(values) for spec, values in piece.arrays.items()}
        seconds = time.perf_counter() - started + sum(seconds for _, seconds in partials)
        rounds = step.rounds + 1
        finished = bool(converged) or rounds >= self.iteration.max_iterations
        return Step(replace(piece, arrays=state), rounds, finished, step.seconds + seconds)

    def end(self, stem_pattern: str, step: Step) -> UnitMetadata:
        stats = {**step.piece.stats, "rounds": step.rounds, "finished": step.finished}
        return write_unit(
            self.files,
            stem_pattern.format(step.rounds),
            replace(step.piece, stats=stats),
            time.perf_counter() - step.seconds,
        )
