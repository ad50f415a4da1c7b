"""Power iteration over the row blocks of a stored graph, as an `Iteration`."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from findling.stages.graph.row_blocks import RowBlock, node_starts, pair_bytes
from findling.stages.protocol import Vector
from findling.storage_schemas.schemas.graph import CHECKPOINT_SLICE, CHECKPOINT_SUMS, DEGREE
from findling.storage_schemas.schemas.spec import Array, Arrays, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit


class VectorSlice(NamedTuple):
    """The entries of the vector that belong to some consecutive row blocks."""

    blocks: range
    values: Vector
    sums: Vector
    """(block, sum). They are kept apart, so that no total depends on the number of workers."""


class GatheredVector(NamedTuple):
    slices: Sequence[Vector]
    totals: Vector


@dataclass(frozen=True)
class PowerIteration(ABC):
    """Each row block multiplies the whole last vector, and `update` makes its next entries of that.

    A block also returns a few sums, such as its share of the squared norm, and the next iteration
    is given their `totals`. Implement the abstract methods, and pass the object to `ctx.iterate`.
    The result has one unit for each block, and the statistics "rounds" and "residual".
    """

    graph: Table
    max_iterations: int
    tolerance: float
    """The iteration ends early once its residual is below this."""

    @abstractmethod
    def start(self, index: int, part: Vector) -> Sequence[float]:
        """Write a block's initial entries into `part`, which is zero, and return its sums."""

    @abstractmethod
    def update(
        self, index: int, constants: Array, totals: Vector, old: Vector, new: Vector
    ) -> Sequence[float]:
        """Turn `new` from a block's product into its next entries, and return its sums."""

    @abstractmethod
    def finish(self, index: int, part: Vector, totals: Vector) -> Arrays:
        """Return the arrays to store, given a block's entries of the final vector."""

    def constants(self, index: int) -> Array:
        """Return a value for each of a block's nodes, which is loaded with it for `update`."""
        return self.graph[index].view(DEGREE)

    def residual(self, totals: Vector) -> float:
        """Return the length of the last step. By default the first sum is its square."""
        return float(totals[0] ** 0.5)

    @cached_property
    def first_nodes(self) -> Array:
        """Each block's first node, and lastly the number of nodes."""
        return offsets(np.array([unit.metadata.shapes[DEGREE.name][0] for unit in self.graph]))

    @cached_property
    def block_bytes(self) -> list[int]:
        return list(8 * np.diff(self.first_nodes) + [pair_bytes(unit) for unit in self.graph])

    @property
    def state_bytes(self) -> int:
        return 8 * int(self.first_nodes[-1])

    @property
    def unit_count(self) -> int:
        return len(self.graph)

    def load(self, index: int) -> tuple[RowBlock, Array]:
        return RowBlock.read(self.graph, index, self._node_starts), self.constants(index)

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

    def step(
        self, loaded: Iterable[tuple[RowBlock, Array]], own: VectorSlice, state: GatheredVector
    ) -> VectorSlice:
        values, sums = self._zeros(own.blocks), []
        for index, (rows, constants) in zip(own.blocks, loaded, strict=True):
            entries = self._entries(own.blocks, index)
            product = rows.times(*state.slices, into=values[entries])
            sums.append(self.update(index, constants, state.totals, own.values[entries], product))
        return VectorSlice(own.blocks, values, np.array(sums))

    def output(
        self, index: int, own: VectorSlice, state: GatheredVector, is_final: bool
    ) -> TaskOutput:
        part = own.values[self._entries(own.blocks, index)]
        checkpoint = {CHECKPOINT_SLICE: part, CHECKPOINT_SUMS: own.sums[own.blocks.index(index)]}
        arrays = self.finish(index, part, state.totals) if is_final else checkpoint
        return TaskOutput(arrays, {} if index else {"residual": self.residual(state.totals)})

    @cached_property
    def _node_starts(self) -> Array:
        return node_starts(self.graph)

    def _entries(self, blocks: range, index: int) -> slice:
        """Return where block `index` lies in the slice of `blocks`."""
        return slice(*self.first_nodes[index : index + 2] - self.first_nodes[blocks.start])

    @cached_property
    def _free_buffers(self) -> dict[range, Vector]:
        return {}

    def _zeros(self, blocks: range) -> Vector:
        """Reuse a buffer that nothing refers to: page faults would take a tenth of the time."""
        buffer = self._free_buffers.pop(blocks, None)
        if buffer is None:
            buffer = np.empty(self.first_nodes[blocks.stop] - self.first_nodes[blocks.start])
        values = np.frombuffer(buffer.data)  # its views then keep it alive, and not just `buffer`
        weakref.finalize(values, self._free_buffers.__setitem__, blocks, buffer)
        values[:] = 0
        return values
