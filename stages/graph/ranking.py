"""Ranks the graph's nodes as LOD does (Vo et al. 2021): Q, then PageRank personalised by Q.

Q is the leading eigenvector of the weight matrix W. Both are found by power iteration. The start
and the limit on iterations are part of the method: run to convergence, PageRank would forget Q
and come close to plain degree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.graph.power_iteration import Block, PowerIteration
from findling.stages.graph.row_blocks import RowBlock, node_starts, pair_bytes
from findling.stages.kernels.sparse import finish_pagerank, finish_quadratic
from findling.stages.protocol import Stage, StageContext, Vector
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.schemas.graph import (
    BEST_KEY,
    BEST_NODE,
    BEST_SCORE,
    DEGREE,
    EIGENVECTOR,
    NODE_COUNT,
    RANK,
    START_NODES,
)
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

Limit = Annotated[int, Field(ge=1, le=100_000)]

LINKAGE = 1e-4
"""γ: the weight of a faint, implicit edge between every two linked nodes."""
RESTART = 1e-4
"""β: the chance of jumping back to a start node."""


@dataclass(frozen=True)
class Ranking(Stage):
    """Rank regions by how well they match other well-matched regions."""

    name: ClassVar[str] = "ranking"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("features", "matching")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (NODE_COUNT, EIGENVECTOR, START_NODES, RANK)

    ranker: Annotated[
        Literal["none", "q", "p", "lod"],
        Field(description="lod: PageRank started from Q. q or p: one of them alone. none: random."),
    ] = "lod"
    q_rounds: Annotated[Limit, Field(description="Most iterations of Q.")] = 50
    pagerank_rounds: Annotated[Limit, Field(description="Most iterations of PageRank.")] = 100
    start_share: Annotated[
        float, Field(gt=0, le=1, description="Share of images whose best node starts PageRank.")
    ] = 0.1
    tolerance: Annotated[float, Field(ge=0, description="Stop once a step is shorter.")] = 1e-6
    seed: Annotated[int, Field(ge=0, description="Follows --seed; for the ranker none.")] = 0

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | ({} if self.ranker == "none" else {"seed": None})

    def worker_bytes(self, images: int) -> float:
        """Room for the vector twice, at some 57 nodes an image, and for the blocks being read."""
        return 7e8 + 2 * 8 * 57 * images

    def run(self, ctx: StageContext) -> Table:
        graph, images = ctx.table("matching"), ctx.table("features")
        blocks, span = range(len(graph)), graph.span
        if self.ranker == "none":
            return ctx.map(
                "ranks", partial(_random_ranks, self.seed, graph, images), blocks, span=span
            )
        starts = None
        if self.ranker != "p":
            q = ctx.iterate("q", Quadratic(graph, self.q_rounds, self.tolerance), span=span)
            if self.ranker == "q":
                return ctx.map("ranks", _q_ranks, list(q), span=span)
            best = ctx.map("best", partial(_best_nodes, q, images), blocks, scratch=True)
            starts = ctx.once("starts", partial(_start_nodes, self.start_share, best))[0]
        walk = PageRank(graph, self.pagerank_rounds, self.tolerance, starts)
        return ctx.iterate("pagerank", walk, span=span)


@dataclass(frozen=True)
class _GraphIteration(PowerIteration[Block]):
    graph: Table
    max_iterations: int
    tolerance: float

    @cached_property
    def lengths(self) -> list[int]:
        return _node_totals(self.graph, DEGREE)

    @cached_property
    def block_bytes(self) -> list[int]:
        return [pair_bytes(unit) + 8 * n for unit, n in zip(self.graph, self.lengths, strict=True)]

    @cached_property
    def linked_nodes(self) -> float:
        """The nodes that have an edge, or 1 if none has, in which case all ranks are 0."""
        return max(self.graph.total("linked_nodes"), 1)

    @cached_property
    def _node_starts(self) -> NDArray[np.int64]:
        return node_starts(self.graph)

    def _rows(self, index: int) -> RowBlock:
        return RowBlock.read(self.graph, index, self._node_starts)


@dataclass(frozen=True)
class Quadratic(_GraphIteration[RowBlock]):
    """Q: v ← (1 − γ)Wv + γ(Σv)e/N′, scaled to unit length; e marks the N′ linked nodes.

    The norm is known only after an iteration, so the next one does the scaling. The totals are
    the four sums that `finish_quadratic` returns.
    """

    def start(self, index: int, part: Vector) -> Sequence[float]:
        part[:] = self.graph[index].view(DEGREE) > 0
        return part.sum(), part.sum(), 0, 0

    def load(self, index: int) -> RowBlock:
        return self._rows(index)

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
class PageRank(_GraphIteration[tuple[RowBlock, Vector]]):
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
        return self._rows(index), self.graph[index].view(DEGREE)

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


def _node_totals(blocks: Table, by_node: ArraySpec) -> list[int]:
    return [unit.shapes[by_node.name][0] for unit in blocks.record.units]


def _block_key_hashes(blocks: Table, images: Table, index: int) -> NDArray[np.uint64]:
    first = index * blocks.span
    count = blocks[index].metadata.shapes[NODE_COUNT.name][0]
    return key_hashes(images, range(first, first + count))


def _best_nodes(q: Table, images: Table, index: int) -> TaskOutput:
    scores, counts = q[index].read(EIGENVECTOR), q[index].read(NODE_COUNT)
    bounds, ids = offsets(counts), np.flatnonzero(counts)
    best = np.array([bounds[i] + scores[bounds[i] : bounds[i + 1]].argmax() for i in ids], np.int64)
    first = sum(_node_totals(q, EIGENVECTOR)[:index])
    keys = _block_key_hashes(q, images, index)[ids]
    return TaskOutput({BEST_NODE: first + best, BEST_SCORE: scores[best], BEST_KEY: keys})


def _start_nodes(share: float, best: Table) -> TaskOutput:
    """Keep the top `share` of the images' best nodes, breaking ties by the image's key."""
    scores = best.read(BEST_SCORE)
    chosen = np.lexsort((best.read(BEST_KEY), -scores))[: max(int(share * len(scores) + 0.5), 1)]
    return TaskOutput({START_NODES: np.sort(best.read(BEST_NODE)[chosen[scores[chosen] > 0]])})


def _random_ranks(seed: int, graph: Table, images: Table, index: int) -> TaskOutput:
    counts, keys = graph[index].read(NODE_COUNT), _block_key_hashes(graph, images, index)
    draws = [1 - generator(key, seed).random(n) for key, n in zip(keys, counts, strict=True)]
    return TaskOutput({NODE_COUNT: counts, RANK: np.concatenate(draws)})


def _q_ranks(q: Unit) -> TaskOutput:
    return TaskOutput({NODE_COUNT: q.read(NODE_COUNT), RANK: q.read(EIGENVECTOR)})
