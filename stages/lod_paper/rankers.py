"""Ranks the graph's nodes as LOD does (Vo et al. 2021): Q, then PageRank personalised by Q.

Q is the leading eigenvector of the weight matrix W. Both are found by power iteration. The start
and the limit on iterations are part of the method: run to convergence, PageRank would forget Q
and come close to plain degree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.stages.graph.power_iteration import GraphIteration
from findling.stages.graph.row_blocks import RowBlock
from findling.stages.kernels.sparse import finish_pagerank, finish_quadratic
from findling.stages.protocol import Vector
from findling.storage_schemas.schemas.graph import (
    DEGREE,
    EIGENVECTOR,
    NODE_COUNT,
    RANK,
    START_NODES,
)
from findling.storage_schemas.schemas.spec import Arrays
from findling.storage_schemas.units import Unit

LINKAGE = 1e-4
"""γ: the weight of a faint, implicit edge between every two linked nodes."""
RESTART = 1e-4
"""β: the chance of jumping back to a start node."""


@dataclass(frozen=True)
class Quadratic(GraphIteration[RowBlock]):
    """Q: v ← (1 − γ)Wv + γ(Σv)e/N′, scaled to unit length; e marks the N′ linked nodes.

    The norm is known only after an iteration, so the next one does the scaling. The totals are
    the four sums that `finish_quadratic` returns.
    """

    def start(self, index: int, part: Vector) -> Sequence[float]:
        part[:] = self.graph[index].view(DEGREE) > 0
        return part.sum(), part.sum(), 0, 0

    def load(self, index: int) -> RowBlock:
        return self.row_block(index)

    def apply(
        self, block: RowBlock, vector: Sequence[Vector], totals: Vector, old: Vector, new: Vector
    ) -> Sequence[float]:
        norm = _norm(totals)
        spread = LINKAGE * totals[1] / norm / self.linked_nodes
        block.times(*vector, into=new)
        return tuple(finish_quadratic(new, old, (1 - LINKAGE) / norm, spread, norm))

    def residual(self, totals: Vector) -> float:
        """Return |v′ − v| for v′ = (v + δ)/|v + δ|, in a form that is exact for small δ."""
        moved, along = totals[2:]
        norm = max(1 + 2 * along + moved, 1e-300) ** 0.5
        excess = (2 * along + moved) / (norm + 1)
        return float(max(moved - 2 * excess * along + excess**2, 0) ** 0.5 / norm)

    def finish(self, index: int, part: Vector, totals: Vector) -> Arrays:
        return {NODE_COUNT: self.graph[index].read(NODE_COUNT), EIGENVECTOR: part / _norm(totals)}


def _norm(totals: Vector) -> float:
    return float(totals[0] ** 0.5) or 1.0


@dataclass(frozen=True)
class PageRank(GraphIteration[tuple[RowBlock, Vector]]):
    """v ← (1 − β)[(1 − γ)WD⁺v + γe/N′] + βu, from v = u, which is uniform on the start nodes.

    The vector is D⁺v, so that each block needs only its own degrees.
    Without start nodes this is P, for which γ = 0 and u = e/N′.
    """

    starts: Unit | None

    @cached_property
    def _start_nodes(self) -> NDArray[np.int64]:
        return np.zeros(0, np.int64) if self.starts is None else self.starts.read(START_NODES)

    def _starts_in(self, first: int, length: int) -> NDArray[np.int64]:
        low, high = np.searchsorted(self._start_nodes, [first, first + length])
        return self._start_nodes[low:high] - first

    def start(self, index: int, part: Vector) -> Sequence[float]:
        degrees = self.graph[index].view(DEGREE)
        if self.starts is None:
            part[degrees > 0] = 1 / self.linked_nodes
        else:
            own = self._starts_in(sum(self.lengths[:index]), len(part))
            part[own] = 1 / max(len(self._start_nodes), 1)
        part /= np.where(degrees > 0, degrees, 1)
        return (0,)

    def load(self, index: int) -> tuple[RowBlock, Vector]:
        return self.row_block(index), self.graph[index].view(DEGREE)

    def apply(
        self,
        block: tuple[RowBlock, Vector],
        vector: Sequence[Vector],
        totals: Vector,
        old: Vector,
        new: Vector,
    ) -> Sequence[float]:
        rows, degrees = block
        gain, spread = 1 - RESTART, RESTART
        if self.starts is not None:
            gain, spread = (1 - RESTART) * (1 - LINKAGE), (1 - RESTART) * LINKAGE
            own = self._starts_in(rows.nodes.start, len(new))
            new[own] = RESTART / max(len(self._start_nodes), 1) / gain
        rows.times(*vector, into=new)
        return (finish_pagerank(new, old, degrees, gain, spread / self.linked_nodes),)

    def residual(self, totals: Vector) -> float:
        return float(totals[0] ** 0.5)

    def finish(self, index: int, part: Vector, totals: Vector) -> Arrays:
        block = self.graph[index]
        return {NODE_COUNT: block.read(NODE_COUNT), RANK: part * block.view(DEGREE)}
