"""Power iteration on a vector that is split by row block, as an `Iteration`."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from findling.stages.graph.row_blocks import RowBlock, node_starts, pair_bytes
from findling.stages.protocol import Vector
from findling.storage_schemas.schemas.graph import CHECKPOINT_SLICE, CHECKPOINT_SUMS, DEGREE
from findling.storage_schemas.schemas.spec import Array, Arrays, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

Block = TypeVar("Block")


class VectorSlice(NamedTuple):
    """The entries of the vector that belong to some consecutive row blocks."""

    blocks: range
    values: Vector
    sums: Vector
    """(block, sum). They are kept apart, so that no total depends on the number of workers."""


class GatheredVector(NamedTuple):
    slices: Sequence[Vector]
    totals: Vector


class PowerIteration(ABC, Generic[Block]):
    """Each row block computes its entries of the next vector from the whole of the last one.

    A block also returns a few sums, such as its share of the squared norm, and the next iteration
    is given their `totals`. Implement the abstract methods, and pass the object to `ctx.iterate`.
    The result has one unit for each block, and the statistics "rounds" and "residual".
    """

    max_iterations: int
    tolerance: float
    """The iteration ends early once its residual is below this."""

    @property
    @abstractmethod
    def lengths(self) -> Sequence[int]:
        """The number of vector entries in each block."""

    @property
    @abstractmethod
    def block_bytes(self) -> Sequence[int]: ...

    @abstractmethod
    def start(self, index: int, part: Vector) -> Sequence[float]:
        """Write a block's initial entries into `part`, which is zero, and return its sums."""

    @abstractmethod
    def load(self, index: int) -> Block: ...

    @abstractmethod
    def apply(
        self, block: Block, vector: Sequence[Vector], totals: Vector, old: Vector, new: Vector
    ) -> Sequence[float]:
        """Write a block's next entries into `new`, which is zero, and return its sums.

        `vector` is the whole last vector in consecutive slices, and `old` is this block's entries.
        """

    @abstractmethod
    def residual(self, totals: Vector) -> float: ...

    @abstractmethod
    def finish(self, index: int, part: Vector, totals: Vector) -> Arrays:
        """Return the arrays to store, given a block's entries of the final vector."""

    @property
    def state_bytes(self) -> int:
        return 8 * sum(self.lengths)

    @property
    def unit_count(self) -> int:
        return len(self.lengths)

    def begin(self, blocks: range, checkpoint: Sequence[Unit]) -> VectorSlice:
        values, sums = self._zeros(blocks), []
        for index in blocks:
            part = values[self._entries(blocks, index)]
            if checkpoint:
                part[:] = checkpoint[index].view(CHECKPOINT_SLICE)
                sums.append(checkpoint[index].read(CHECKPOINT_SUMS).tolist())
            else:
                sums.append(self.start(index, part))
        return VectorSlice(blocks, values, np.array(sums))

    def gather(self, parts: Sequence[VectorSlice]) -> GatheredVector:
        totals = np.concatenate([part.sums for part in parts]).sum(axis=0)
        return GatheredVector([part.values for part in parts], totals)

    def has_converged(self, state: GatheredVector) -> bool:
        return self.residual(state.totals) < self.tolerance

    def step(self, loaded: Iterable[Block], own: VectorSlice, state: GatheredVector) -> VectorSlice:
        values, sums = self._zeros(own.blocks), []
        for index, block in zip(own.blocks, loaded, strict=True):
            entries = self._entries(own.blocks, index)
            sums.append(self.apply(block, *state, own.values[entries], values[entries]))
        return VectorSlice(own.blocks, values, np.array(sums))

    def output(
        self, index: int, own: VectorSlice, state: GatheredVector, is_final: bool
    ) -> TaskOutput:
        part = own.values[self._entries(own.blocks, index)]
        checkpoint = {CHECKPOINT_SLICE: part, CHECKPOINT_SUMS: own.sums[own.blocks.index(index)]}
        arrays = self.finish(index, part, state.totals) if is_final else checkpoint
        return TaskOutput(arrays, {} if index else {"residual": self.residual(state.totals)})

    @cached_property
    def _offsets(self) -> Array:
        return offsets(np.array(self.lengths))

    def _entries(self, blocks: range, index: int) -> slice:
        """Return where block `index` lies in the slice of `blocks`."""
        return slice(*self._offsets[index : index + 2] - self._offsets[blocks.start])

    @cached_property
    def _free_buffers(self) -> dict[range, Vector]:
        return {}

    def _zeros(self, blocks: range) -> Vector:
        """Reuse a buffer that nothing refers to: page faults would take a tenth of the time."""
        buffer = self._free_buffers.pop(blocks, None)
        if buffer is None:
            buffer = np.empty(self._offsets[blocks.stop] - self._offsets[blocks.start])
        values = np.frombuffer(buffer.data)  # its views then keep it alive, and not just `buffer`
        weakref.finalize(values, self._free_buffers.__setitem__, blocks, buffer)
        values[:] = 0
        return values


@dataclass(frozen=True)
class GraphIteration(PowerIteration[Block]):
    """A power iteration over the row blocks of a stored graph."""

    graph: Table
    max_iterations: int
    tolerance: float

    @cached_property
    def lengths(self) -> list[int]:
        return [unit.shapes[DEGREE.name][0] for unit in self.graph.record.units]

    @cached_property
    def block_bytes(self) -> list[int]:
        return [pair_bytes(unit) + 8 * n for unit, n in zip(self.graph, self.lengths, strict=True)]

    @cached_property
    def linked_nodes(self) -> float:
        """The nodes that have an edge, or 1 if none has, in which case all ranks are 0."""
        return max(self.graph.total("linked_nodes"), 1)

    @cached_property
    def _node_starts(self) -> Array:
        return node_starts(self.graph)

    def row_block(self, index: int) -> RowBlock:
        return RowBlock.read(self.graph, index, self._node_starts)
