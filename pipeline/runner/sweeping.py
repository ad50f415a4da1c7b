"""Plays a `Sweep` from checkpoint to checkpoint. The workers' side is in `lanes.py`."""

import re
import time
from functools import partial
from typing import Any

from findling.pipeline.runner.partitions import Team
from findling.pipeline.runner.rounds import CHECKPOINT_SECONDS, TRANSIENT_ERRORS, Rounds
from findling.stages.protocol import Sweep
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import remove_unit

SWEEP_ATTEMPTS = 8
"""From one checkpoint. Any of many workers that goes costs one."""


def play_sweep(rounds: Rounds, round_name: str, sweep: Sweep[Any], span: int) -> Table:
    rounds.open(round_name, sweep.max_iterations)
    journal, progress, before = rounds.run.journal, rounds.progress, rounds.progress.model_copy()
    prefix = f"{rounds.folder}/{round_name}"
    stem = partial(_stem, prefix, fingerprint(rounds.lineage()))
    team = Team(sweep, rounds.files, stem, rounds.run.resident_share)
    units = _furthest(rounds, team, prefix)
    seconds, failures, shown, shown_at = CHECKPOINT_SECONDS, 0, -1, 0.0

    def show(reached: int, total: int = sweep.max_iterations) -> None:
        nonlocal shown, shown_at
        progress.units_done = before.units_done + reached
        progress.units_total = before.units_total - sweep.max_iterations + total
        if (reached, total) != (shown, sweep.max_iterations):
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
        executor, left = rounds.run.session.executor, sweep.max_iterations - done
        try:
            lanes = executor.lockstep(team, units or None, left, seconds, partial(tick, done))
        except TRANSIENT_ERRORS:
            failures += 1
            if failures == SWEEP_ATTEMPTS:
                raise
            continue
        journal.lease.check()
        concurrently(partial(remove_unit, rounds.files), [unit.path for unit in units])
        units, failures = [unit for lane in lanes for unit in lane], 0
        if shown > done:  # a checkpoint that takes over a second comes that much less often
            seconds = CHECKPOINT_SECONDS * max(1, time.monotonic() - shown_at)


def _stem(prefix: str, inputs: str, index: int, after: int | None) -> str:
    return f"{prefix}{'' if after is None else f'_{after}'}-{index:06d}-{inputs}"


def _furthest(rounds: Rounds, team: Team, prefix: str) -> list[UnitMetadata]:
    """Return a sweep's result, or else its last whole checkpoint, or else nothing."""
    pattern = re.compile(rf"{prefix}_(\d+)-")
    checkpoints = [found for stem in rounds.stored.stems if (found := pattern.match(stem))]
    rounds.mark_scratch(found.string for found in checkpoints)
    for after in (None, *sorted({int(found[1]) for found in checkpoints}, reverse=True)):
        units = rounds.stored.find_all(team.stem(i, after) for i in range(team.blocks))
        if all(units):
            return list(filter(None, units))
    return []
