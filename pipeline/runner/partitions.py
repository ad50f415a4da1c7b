"""The workers' side of `ctx.iterate`. Each worker holds a *partition*: some consecutive blocks.

In each iteration, a worker all-gathers every partition's part of the state, and computes its own
next part. Parts go straight from worker to worker, and never to the client.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from findling.stages.protocol import Iteration
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.schemas.spec import Array, offsets
from findling.storage_schemas.units import Unit, write_unit

IO_THREADS = 2
"""Also the number of blocks that are read ahead, while another is in use."""
STATE_COPIES = 2
"""A worker holds the last state, its own new part, and parts that Dask has yet to release."""


@dataclass(frozen=True)
class PartitionState:
    """A partition's part of the state, after some iterations."""

    part: Any
    nbytes: int
    iterations: int
    seconds: float
    result: list[UnitMetadata] | None = None
    """Replaces `part` on convergence, so that iterations already submitted cost nothing."""

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(frozen=True, eq=False)
class IterationPlan:
    """Implements the executor's `Partitioned`."""

    iteration: Iteration[Any, Any, Any]
    files: Files
    stem: Callable[[int, int | None], str]
    """Names a unit by its index, and by a checkpoint's iterations or None for the result."""
    resident_share: float

    @property
    def blocks(self) -> int:
        return len(self.iteration.block_bytes)

    def partition(self, number: int, count: int, memory: float) -> "LoadedPartition":
        sizes = np.array(self.iteration.block_bytes) + 1
        cuts = _even_cuts(sizes, count)
        blocks = range(cuts[number], cuts[number + 1])
        room = self.resident_share * (memory - STATE_COPIES * self.iteration.state_bytes)
        fitting = blocks[: np.count_nonzero(sizes[blocks].cumsum() <= room)]
        with ThreadPoolExecutor(IO_THREADS) as pool:
            resident = list(pool.map(self.iteration.load, fitting))
        return LoadedPartition(self, number, blocks, resident, int(sizes[fitting].sum()))


def _even_cuts(sizes: Array, count: int) -> list[int]:
    """Return the bounds of `count` partitions of about equal size, none of them empty."""
    ends, cuts = offsets(sizes), [0]
    for number in range(1, count + 1):
        nearest = int(np.abs(ends - ends[-1] * number / count).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes) - (count - number)))
    return cuts


@dataclass(frozen=True)
class LoadedPartition:
    """Implements the executor's `Partition`."""

    plan: IterationPlan
    number: int
    blocks: range
    resident: Sequence[Any]
    """The first blocks, which stay in memory. The others are read again in every iteration."""
    resident_bytes: int

    def __sizeof__(self) -> int:
        return self.resident_bytes

    def begin(self, checkpoint: Sequence[UnitMetadata]) -> PartitionState:
        plan, started = self.plan, time.perf_counter()
        part = plan.iteration.begin(self.blocks, [Unit(plan.files, unit) for unit in checkpoint])
        nbytes = plan.iteration.state_bytes * len(self.blocks) // plan.blocks
        iterations = int(checkpoint[0].stats["rounds"]) if checkpoint else 0
        before = sum(unit.seconds for unit in checkpoint[self.blocks.start : self.blocks.stop])
        return PartitionState(part, nbytes, iterations, before + time.perf_counter() - started)

    def step(self, *states: PartitionState) -> PartitionState:
        own, started = states[self.number], time.perf_counter()
        if own.result is not None:
            return own
        gathered, is_final = self._gather(states)
        if is_final:
            return replace(own, part=None, nbytes=0, result=self.end(*states))
        with ThreadPoolExecutor(IO_THREADS) as pool:
            part = self.plan.iteration.step(self._loaded(pool), own.part, gathered)
        seconds = own.seconds + time.perf_counter() - started
        return PartitionState(part, own.nbytes, own.iterations + 1, seconds)

    def end(self, *states: PartitionState) -> list[UnitMetadata]:
        """Store the result or a checkpoint. Unit i is written by the partition with block i."""
        own, iteration = states[self.number], self.plan.iteration
        if own.result is not None:
            return own.result
        gathered, is_final = self._gather(states)
        seconds = sum(state.seconds for state in states) / iteration.unit_count

        def store(index: int) -> UnitMetadata:
            started = time.perf_counter() - seconds
            output = iteration.output(index, own.part, gathered, is_final)
            if index == 0:
                stats = {"rounds": own.iterations, **output.stats, "finished": is_final}
                output = replace(output, stats=stats)
            stem = self.plan.stem(index, None if is_final else own.iterations)
            return write_unit(self.plan.files, stem, output, started)

        with ThreadPoolExecutor(IO_THREADS) as pool:
            return list(pool.map(store, (i for i in self.blocks if i < iteration.unit_count)))

    def _gather(self, states: Sequence[PartitionState]) -> tuple[Any, bool]:
        """Return the whole state, and whether it is final."""
        iteration, done = self.plan.iteration, states[0].iterations
        gathered = iteration.gather([state.part for state in states])
        has_converged = done > 0 and iteration.has_converged(gathered)
        return gathered, has_converged or done >= iteration.max_iterations

    def _loaded(self, pool: ThreadPoolExecutor) -> Iterator[Any]:
        load = self.plan.iteration.load
        reads = (pool.submit(load, index) for index in self.blocks[len(self.resident) :])
        ahead = deque(islice(reads, IO_THREADS))

        def streamed() -> Iterator[Any]:
            while ahead:
                block = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                yield block

        return chain(self.resident, streamed())
