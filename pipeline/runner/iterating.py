"""The client's side of `ctx.iterate`: checkpoints, progress and retries."""

import re
import time
from functools import partial
from typing import Any

from findling.pipeline.runner.partitions import IterationPlan
from findling.pipeline.runner.rounds import TRANSIENT_ERRORS, Rounds
from findling.stages.protocol import Iteration
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import remove_unit

CHECKPOINT_SECONDS = 20.0
ATTEMPTS_PER_CHECKPOINT = 8
"""More than a task gets, since the loss of any one worker costs an attempt."""


def run_iteration(
    rounds: Rounds, round_name: str, iteration: Iteration[Any, Any, Any], span: int
) -> Table:
    rounds.open(round_name, iteration.max_iterations)
    journal, progress, before = rounds.run.journal, rounds.progress, rounds.progress.model_copy()
    prefix = f"{rounds.folder}/{round_name}"
    stem = partial(_stem, prefix, fingerprint(rounds.lineage()))
    plan = IterationPlan(iteration, rounds.files, stem, rounds.run.configuration.run.resident_share)
    units = _latest_checkpoint(rounds, plan, prefix)
    seconds, failures, shown, shown_at = CHECKPOINT_SECONDS, 0, -1, 0.0

    def show(reached: int, total: int = iteration.max_iterations) -> None:
        nonlocal shown, shown_at
        progress.units_done = before.units_done + reached
        progress.units_total = before.units_total - iteration.max_iterations + total
        if (reached, total) != (shown, iteration.max_iterations):
            shown, shown_at = reached, time.monotonic()
            journal.observer.advance(progress, round_name, reached, total)

    def tick(done: int, more: int) -> None:
        show(done + more)
        journal.tick()

    while True:
        done = int(units[0].stats["rounds"]) if units else 0
        progress.core_seconds = before.core_seconds + sum(unit.seconds for unit in units)
        if units and units[0].stats["finished"]:
            show(done, done)
            return rounds.close(round_name, units, span)
        show(done)
        executor, left = rounds.run.session.executor, iteration.max_iterations - done
        try:
            written = executor.iterate(plan, units, left, seconds, partial(tick, done))
        except TRANSIENT_ERRORS:
            failures += 1
            if failures == ATTEMPTS_PER_CHECKPOINT:
                raise
            continue
        journal.lease.check()
        concurrently(partial(remove_unit, rounds.files), [unit.path for unit in units])
        units, failures = [unit for partition in written for unit in partition], 0
        if shown > done:  # a checkpoint that takes over a second comes that much less often
            seconds = CHECKPOINT_SECONDS * max(1, time.monotonic() - shown_at)


def _stem(prefix: str, inputs: str, index: int, iterations: int | None) -> str:
    return f"{prefix}{'' if iterations is None else f'_{iterations}'}-{index:06d}-{inputs}"


def _latest_checkpoint(rounds: Rounds, plan: IterationPlan, prefix: str) -> list[UnitMetadata]:
    """Return the stored result, or else the last complete checkpoint, or else nothing."""
    pattern = re.compile(rf"{prefix}_(\d+)-")
    checkpoints = [found for stem in rounds.stored.stems if (found := pattern.match(stem))]
    rounds.mark_scratch(found.string for found in checkpoints)
    for iterations in (None, *sorted({int(found[1]) for found in checkpoints}, reverse=True)):
        units = rounds.stored.find_all(
            plan.stem(i, iterations) for i in range(plan.iteration.unit_count)
        )
        if all(units):
            return list(filter(None, units))
    return []
