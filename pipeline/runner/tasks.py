"""What runs on the workers: a stage's function, then the writing of its result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from findling.stages.protocol import Iteration
from findling.storage_schemas.files import Files
from findling.storage_schemas.records import Receipt
from findling.storage_schemas.units import Piece, Unit, write_unit

T = TypeVar("T")


@dataclass(frozen=True)
class Job(Generic[T]):
    index: int
    stem: str
    unit: T


def compute_and_store(files: Files, compute: Callable[[T], Piece], job: Job[T]) -> Receipt:
    started = time.perf_counter()
    return write_unit(files, job.stem, compute(job.unit), started)


def compute_and_discard(compute: Callable[[T], Piece], unit: T) -> None:
    compute(unit)


def ignore_unit(compute: Callable[[], Piece], _: None) -> Piece:
    return compute()


@dataclass(frozen=True)
class Step:
    """An iteration's state after some rounds."""

    piece: Piece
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

    def begin(self, checkpoint: Receipt | None) -> Step:
        if checkpoint is None:
            started = time.perf_counter()
            return Step(Piece(self.iteration.start()), 0, False, time.perf_counter() - started)
        unit = Unit(self.files, checkpoint)
        state = {spec: unit.read(spec) for spec in self.iteration.state_arrays}
        return Step(Piece(state), int(checkpoint.stats["rounds"]), False, checkpoint.seconds)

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
        finished = bool(converged) or rounds >= self.iteration.most_rounds
        return Step(replace(piece, arrays=state), rounds, finished, step.seconds + seconds)

    def end(self, stem_pattern: str, step: Step) -> Receipt:
        stats = {**step.piece.stats, "rounds": step.rounds, "finished": step.finished}
        return write_unit(
            self.files,
            stem_pattern.format(step.rounds),
            replace(step.piece, stats=stats),
            time.perf_counter() - step.seconds,
        )
