"""A sweep on the workers. Each has a *lane*: a run of blocks, and their part of the vector.

In a round, a lane takes the other lanes' parts straight from their workers, and makes its own anew.
Sums are kept block by block, so that no result depends on where the lanes are cut.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from findling.stages.protocol import Sweep, Vector
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.schemas.graph import SWEEP_PART, SWEEP_SUMS
from findling.storage_schemas.schemas.spec import offsets
from findling.storage_schemas.units import TaskOutput, Unit, write_unit

BLOCKS_AHEAD = 2
"""Read while another is multiplied."""
VECTOR_COPIES = 2
"""A worker holds the last round's vector, its own new part, and what has yet to be released."""


@dataclass(frozen=True)
class Part:
    """A lane's share of the vector after some rounds."""

    values: Vector
    sums: Vector
    """A row for each block."""
    rounds: int
    seconds: float

    def __sizeof__(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True, eq=False)
class Team:
    """A sweep as the executor's lanes."""

    sweep: Sweep[Any]
    files: Files
    stem: Callable[[int, int | None], str]
    """Names a block's unit: its checkpoint after some rounds, or with None its result."""
    resident_share: float

    @property
    def blocks(self) -> int:
        return len(self.sweep.lengths)

    def lane(self, number: int, lanes: int, memory: float) -> "Lane":
        sizes = np.array(self.sweep.block_bytes) + 1
        cuts = _even_cuts(sizes, lanes)
        blocks = range(cuts[number], cuts[number + 1])
        room = self.resident_share * (memory - VECTOR_COPIES * 8 * sum(self.sweep.lengths))
        fitting = blocks[: np.count_nonzero(sizes[blocks].cumsum() <= room)]
        with ThreadPoolExecutor(BLOCKS_AHEAD) as pool:
            resident = list(pool.map(self.sweep.load, fitting))
        return Lane(self, number, blocks, resident, int(sizes[fitting].sum()))


def _even_cuts(sizes: Vector, lanes: int) -> list[int]:
    """Cut blocks into runs of about equal size, none of them empty."""
    ends, cuts = offsets(sizes), [0]
    for lane in range(1, lanes + 1):
        nearest = int(np.abs(ends - ends[-1] * lane / lanes).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes) - (lanes - lane)))
    return cuts


@dataclass(frozen=True)
class Lane:
    team: Team
    number: int
    blocks: range
    resident: Sequence[Any]
    """Its first blocks. The others are read again in every round."""
    resident_bytes: int
    _released: deque[Vector] = field(default_factory=lambda: deque(maxlen=1))

    def __sizeof__(self) -> int:
        return self.resident_bytes

    def begin(self, checkpoint: Sequence[UnitMetadata] | None) -> Part:
        started, sums, before = time.perf_counter(), [], 0.0
        values = self._zeros()
        for index, own in zip(self.blocks, self._by_block(values), strict=True):
            if checkpoint is None:
                sums.append(self.team.sweep.start(index, own))
                continue
            unit = Unit(self.team.files, checkpoint[index])
            own[:] = unit.view(SWEEP_PART)
            sums.append(unit.read(SWEEP_SUMS).tolist())
            before += unit.metadata.seconds
        rounds = int(checkpoint[0].stats["rounds"]) if checkpoint else 0
        return Part(values, np.array(sums), rounds, before + time.perf_counter() - started)

    def step(self, *parts: Part) -> Part:
        """Rounds after the last one change nothing."""
        started, last, totals = time.perf_counter(), parts[self.number], _totals(parts)
        if self._is_final(last.rounds, totals):
            return last
        vector, values = [part.values for part in parts], self._zeros()
        with ThreadPoolExecutor(BLOCKS_AHEAD) as pool:
            each = (self._loaded(pool), self._by_block(last.values), self._by_block(values))
            sums = [
                self.team.sweep.apply(block, vector, totals, old, new)
                for block, old, new in zip(*each, strict=True)
            ]
        seconds = last.seconds + time.perf_counter() - started
        return Part(values, np.array(sums), last.rounds + 1, seconds)

    def end(self, *parts: Part) -> list[UnitMetadata]:
        """Store a unit for each block. The first of all has the statistics."""
        sweep, last, totals = self.team.sweep, parts[self.number], _totals(parts)
        is_final = self._is_final(last.rounds, totals)
        stats = {"rounds": last.rounds, "residual": sweep.residual(totals), "finished": is_final}

        def store(index: int, own: Vector, sums: Vector) -> UnitMetadata:
            started = time.perf_counter() - last.seconds / len(self.blocks)
            checkpoint = {SWEEP_PART: own, SWEEP_SUMS: sums}
            arrays = sweep.finish(index, own, totals) if is_final else checkpoint
            stem = self.team.stem(index, None if is_final else last.rounds)
            return write_unit(
                self.team.files, stem, TaskOutput(arrays, {} if index else stats), started
            )

        with ThreadPoolExecutor(BLOCKS_AHEAD) as pool:
            return list(pool.map(store, self.blocks, self._by_block(last.values), last.sums))

    def _is_final(self, rounds: int, totals: Vector) -> bool:
        sweep = self.team.sweep
        is_settled = rounds > 0 and sweep.residual(totals) < sweep.tolerance
        return is_settled or rounds >= sweep.max_iterations

    @property
    def _lengths(self) -> Sequence[int]:
        return self.team.sweep.lengths[self.blocks.start : self.blocks.stop]

    def _zeros(self) -> Vector:
        """Reuses a part that nothing holds any more: fresh pages would take a tenth of a round."""
        memory = self._released.pop() if self._released else np.empty(sum(self._lengths))
        values = np.frombuffer(memory.data)  # its views then keep it alive, and not just `memory`
        weakref.finalize(values, self._released.append, memory)
        values[:] = 0
        return values

    def _by_block(self, values: Vector) -> list[Vector]:
        return [values[a:b] for a, b in pairwise(offsets(np.array(self._lengths)))]

    def _loaded(self, pool: ThreadPoolExecutor) -> Iterator[Any]:
        load = self.team.sweep.load
        reads = (pool.submit(load, index) for index in self.blocks[len(self.resident) :])
        ahead = deque(islice(reads, BLOCKS_AHEAD))

        def streamed() -> Iterator[Any]:
            while ahead:
                block = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                yield block

        return chain(self.resident, streamed())


def _totals(parts: Sequence[Part]) -> Vector:
    return np.asarray(np.concatenate([part.sums for part in parts]).sum(axis=0))
