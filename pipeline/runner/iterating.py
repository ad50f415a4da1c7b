"""Implements `ctx.iterate`. Each worker holds a *partition*: some consecutive row blocks.

In each iteration, a worker all-gathers every partition's slice of the vector, and computes its own
next slice. Slices go straight from worker to worker. The client sees to checkpoints and retries.
"""

import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from findling.cluster.executor import Leg
from findling.pipeline.runner.rounds import TRANSIENT_ERRORS, Rounds
from findling.stages.graph.row_blocks import RowBlock, node_starts, pair_bytes
from findling.stages.protocol import Doubles, PowerIteration
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.schemas.graph import CHECKPOINT_SLICE, CHECKPOINT_SUMS
from findling.storage_schemas.schemas.spec import Array, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit, remove_unit, write_unit

CHECKPOINT_SECONDS = 20.0
ATTEMPTS_PER_CHECKPOINT = 8
"""More than a task gets, since any one worker that dies or is retired costs an attempt."""
IO_THREADS = 2
"""Also the number of blocks that are read ahead, while another is in use."""
VECTOR_COPIES = 2
"""A worker holds the last vector, its own new slice, and slices that Dask has yet to release."""


@dataclass(frozen=True)
class VectorSlice:
    """A partition's entries of the vector, after some iterations."""

    values: Doubles
    sums: Doubles
    """(block, sum). They are kept apart, so that no total depends on the number of workers."""
    iterations: int
    seconds: float
    result: list[UnitMetadata] | None = None
    """Replaces `values` on convergence, so that iterations already submitted cost nothing."""

    def __sizeof__(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True, eq=False)
class IterationPlan:
    """Implements the executor's `Partitioned`."""

    iteration: PowerIteration
    stem: Callable[[int, int | None], str]
    """Names a unit by its index, and by a checkpoint's iterations or None for the result."""
    resident_share: float

    @property
    def blocks(self) -> int:
        return len(self.iteration.graph)

    def partition(self, number: int, count: int, memory: float) -> "LoadedPartition":
        graph, first_nodes = self.iteration.graph, self.iteration.first_nodes
        sizes = 8 * np.diff(first_nodes) + [pair_bytes(unit) for unit in graph] + 1
        blocks = range(*_even_cuts(sizes, count)[number : number + 2])
        room = self.resident_share * (memory - VECTOR_COPIES * 8 * first_nodes[-1])
        fitting = blocks[: np.count_nonzero(sizes[blocks].cumsum() <= room)]
        return LoadedPartition(self, number, blocks, fitting, int(sizes[fitting].sum()))


def _even_cuts(sizes: Array, count: int) -> list[int]:
    """Return the bounds of `count` partitions of about equal size, none of them empty."""
    ends, cuts = offsets(sizes), [0]
    for number in range(1, count + 1):
        nearest = int(np.abs(ends - ends[-1] * number / count).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes) - (count - number)))
    return cuts


class LoadedPartition:
    """Implements the executor's `Partition`.

    The `fitting` blocks stay in memory. The others are read again in every iteration.
    """

    def __init__(
        self, plan: IterationPlan, number: int, blocks: range, fitting: range, nbytes: int
    ) -> None:
        self._iteration, self._stem = plan.iteration, plan.stem
        self._number, self._blocks, self._nbytes = number, blocks, nbytes
        self._node_starts = node_starts(plan.iteration.graph)
        self._free_buffers: dict[range, Doubles] = {}
        with ThreadPoolExecutor(IO_THREADS) as pool:
            self.resident = list(pool.map(self._load, fitting))

    def __sizeof__(self) -> int:
        return self._nbytes

    def begin(self, checkpoint: Sequence[UnitMetadata]) -> VectorSlice:
        started, values, sums = time.perf_counter(), self._zeros(), []
        for index in self._blocks:
            if checkpoint:
                unit = Unit(self._iteration.graph.files, checkpoint[index])
                values[self._entries(index)] = unit.view(CHECKPOINT_SLICE)
                sums.append(unit.read(CHECKPOINT_SUMS).tolist())
                started -= unit.metadata.seconds
            else:
                sums.append(self._iteration.start(index, values[self._entries(index)]))
        iterations = int(checkpoint[0].stats["rounds"]) if checkpoint else 0
        return VectorSlice(values, np.array(sums), iterations, time.perf_counter() - started)

    def step(self, *slices: VectorSlice) -> VectorSlice:
        own, started = slices[self._number], time.perf_counter()
        if own.result is not None:
            return own
        totals, is_final = self._gather(slices)
        if is_final:
            return replace(own, values=np.empty(0), result=self.end(*slices))
        vector, values, sums = [each.values for each in slices], self._zeros(), []
        with ThreadPoolExecutor(IO_THREADS) as pool:
            for index, (rows, constants) in zip(self._blocks, self._loaded(pool), strict=True):
                old, new = own.values[self._entries(index)], values[self._entries(index)]
                rows.times(*vector, into=new)
                sums.append(self._iteration.update(index, constants, totals, old, new))
        seconds = own.seconds + time.perf_counter() - started
        return VectorSlice(values, np.array(sums), own.iterations + 1, seconds)

    def end(self, *slices: VectorSlice) -> list[UnitMetadata]:
        """Store the result or a checkpoint, as a unit for each block."""
        own, iteration = slices[self._number], self._iteration
        if own.result is not None:
            return own.result
        totals, is_final = self._gather(slices)
        seconds = sum(each.seconds for each in slices) / len(iteration.graph)
        residual = iteration.residual(totals)
        stats = {"rounds": own.iterations, "residual": residual, "finished": is_final}

        def store(index: int, sums: Doubles) -> UnitMetadata:
            started, part = time.perf_counter() - seconds, own.values[self._entries(index)]
            checkpoint = {CHECKPOINT_SLICE: part, CHECKPOINT_SUMS: sums}
            arrays = iteration.finish(index, part, totals) if is_final else checkpoint
            stem = self._stem(index, None if is_final else own.iterations)
            output = TaskOutput(arrays, {} if index else stats)
            return write_unit(iteration.graph.files, stem, output, started)

        with ThreadPoolExecutor(IO_THREADS) as pool:
            return list(pool.map(store, self._blocks, own.sums))

    def _gather(self, slices: Sequence[VectorSlice]) -> tuple[Doubles, bool]:
        """Return the totals of all the blocks' sums, and whether the vector is final."""
        iteration, done = self._iteration, slices[0].iterations
        totals = np.concatenate([each.sums for each in slices]).sum(axis=0)
        has_converged = done > 0 and iteration.residual(totals) < iteration.tolerance
        return totals, has_converged or done >= iteration.max_iterations

    def _load(self, index: int) -> tuple[RowBlock, Array]:
        rows = RowBlock.read(self._iteration.graph, index, self._node_starts)
        return rows, self._iteration.constants(index)

    def _loaded(self, pool: ThreadPoolExecutor) -> Iterator[tuple[RowBlock, Array]]:
        reads = (pool.submit(self._load, index) for index in self._blocks[len(self.resident) :])
        ahead = deque(islice(reads, IO_THREADS))
        yield from self.resident
        while ahead:
            block = ahead.popleft().result()
            ahead.extend(islice(reads, 1))
            yield block

    def _entries(self, index: int) -> slice:
        """Return where block `index` lies in this partition's slice."""
        first_nodes = self._iteration.first_nodes
        return slice(*first_nodes[index : index + 2] - first_nodes[self._blocks.start])

    def _zeros(self) -> Doubles:
        """Reuse a buffer that nothing refers to: page faults would take a tenth of the time."""
        buffer = self._free_buffers.pop(self._blocks, None)
        if buffer is None:
            buffer = np.empty(self._entries(self._blocks[-1]).stop)
        values = np.frombuffer(buffer.data)  # its views then keep it alive, and not just `buffer`
        weakref.finalize(values, self._free_buffers.__setitem__, self._blocks, buffer)
        values[:] = 0
        return values


def run_iteration(rounds: Rounds, round_name: str, iteration: PowerIteration, span: int) -> Table:
    """In the stage's progress, each iteration counts as a unit."""
    rounds.begin(round_name, iteration.max_iterations)
    run, progress, before = rounds.run, rounds.progress, rounds.progress.model_copy()
    prefix, name = f"{rounds.folder}/{round_name}", f"{progress.name}-{round_name}"
    stem = partial(_stem, prefix, fingerprint(rounds.lineage()))
    plan = IterationPlan(iteration, stem, run.configuration.run.resident_share)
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
        executor, leg = run.session.executor, Leg(units, iteration.max_iterations - done, seconds)
        tick(done, 0)
        try:
            written = executor.iterate(name, plan, leg, partial(tick, done))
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
        stems = (plan.stem(index, iterations) for index in range(plan.blocks))
        units = concurrently(rounds.stored.find, stems)
        if all(units):
            return list(filter(None, units))
    return []
