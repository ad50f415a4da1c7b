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
"""More than a task gets, since any one worker that dies or is retired costs an attempt."""


def run_iteration(
    rounds: Rounds, round_name: str, iteration: Iteration[Any, Any, Any], span: int
) -> Table:
    """In the stage's progress, each iteration counts as a unit."""
    rounds.begin(round_name, iteration.max_iterations)
    run, progress, before = rounds.run, rounds.progress, rounds.progress.model_copy()
    prefix, name = f"{rounds.folder}/{round_name}", f"{progress.name}-{round_name}"
    stem = partial(_stem, prefix, fingerprint(rounds.lineage()))
    plan = IterationPlan(iteration, rounds.files, stem, run.configuration.run.resident_share)
    units = _latest_checkpoint(rounds, plan, prefix)
    seconds, failures, shown, shown_at = CHECKPOINT_SECONDS, 0, -1, 0.0

    def tick(done: int, more: int) -> None:
        nonlocal shown, shown_at
        if done + more != shown:
            shown, shown_at = done + more, time.monotonic()
            progress.units_done = before.units_done + shown
            rounds.report(round_name, shown, iteration.max_iterations)
        run.tick()

    while True:
        done = int(units[0].stats["rounds"]) if units else 0
        progress.core_seconds = before.core_seconds + sum(unit.seconds for unit in units)
        if units and units[0].stats["finished"]:
            progress.units_total = progress.units_done = before.units_done + done
            return rounds.close(round_name, units, span)
        executor, left = run.session.executor, iteration.max_iterations - done
        tick(done, 0)
        try:
            written = executor.iterate(name, plan, units, left, seconds, partial(tick, done))
        except TRANSIENT_ERRORS:
            # Checkpoint after the next iteration: a cluster that is shrinking will lose more.
            failures, seconds = failures + 1, 0
            if failures == ATTEMPTS_PER_CHECKPOINT:
                raise
            continue
        run.lease.check()
        concurrently(partial(remove_unit, rounds.files), [unit.path for unit in units])
        units, failures = [unit for partition in written for unit in partition], 0
        # A checkpoint that takes over a second comes that much less often.
        seconds = CHECKPOINT_SECONDS * max(1, time.monotonic() - shown_at if shown > done else 0)


def _stem(prefix: str, inputs: str, index: int, iterations: int | None) -> str:
    return f"{prefix}{'' if iterations is None else f'_{iterations}'}-{index:06d}-{inputs}"


def _latest_checkpoint(rounds: Rounds, plan: IterationPlan, prefix: str) -> list[UnitMetadata]:
    """Return the stored result, or else the last complete checkpoint, or else nothing."""
    pattern = re.compile(rf"{prefix}_(\d+)-")
    checkpoints = [found for stem in rounds.stored.stems if (found := pattern.match(stem))]
    rounds.scratch.update(path for one in checkpoints for path in rounds.stored.paths(one.string))
    for iterations in (None, *sorted({int(found[1]) for found in checkpoints}, reverse=True)):
        units = rounds.stored.find_all(
            plan.stem(i, iterations) for i in range(plan.iteration.unit_count)
        )
        if all(units):
            return list(filter(None, units))
    return []
