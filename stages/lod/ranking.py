"""Ranks the graph's nodes as LOD does (Vo et al. 2021): Q, then PageRank personalised by Q.

Both are power iterations over row blocks. The start and the cap on rounds are part of the
method: run to convergence, PageRank would forget Q and come close to plain degree.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.lod.graph import RowBlock, bytes_in_memory, node_slice
from findling.stages.protocol import Stage, Work
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.arrays import HASHES
from findling.storage_schemas.lod_arrays import (
    DEGREE,
    EIGENVECTOR,
    EIGENVECTOR_SUM,
    NODE_COUNT,
    RANK,
    RANK_PER_DEGREE,
    START_NODES,
)
from findling.storage_schemas.spec import Arrays, ArraySpec, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Piece, Unit

Vector = NDArray[np.float64]
Rounds = Annotated[int, Field(ge=1, le=100_000)]

LINKAGE = 1e-4
"""γ: a faint edge between all nodes that have any, which is never stored."""
RESTART = 1e-4
"""β: the chance of jumping back to a start node."""


@dataclass(frozen=True)
class Ranking(Stage):
    """Rank regions by how well they match other well-matched regions."""

    name: ClassVar[str] = "ranking"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("features", "matching")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        EIGENVECTOR,
        EIGENVECTOR_SUM,
        START_NODES,
        RANK_PER_DEGREE,
        NODE_COUNT,
        RANK,
    )

    ranker: Annotated[
        Literal["none", "q", "p", "lod"],
        Field(description="lod: PageRank started from Q. q or p: one of them alone. none: random."),
    ] = "lod"
    q_rounds: Annotated[Rounds, Field(description="Most iterations of Q.")] = 50
    pagerank_rounds: Annotated[Rounds, Field(description="Most iterations of PageRank.")] = 100
    start_share: Annotated[
        float, Field(gt=0, le=1, description="Share of images whose best node starts PageRank.")
    ] = 0.1
    tolerance: Annotated[float, Field(ge=0, description="Stop once a step is shorter.")] = 1e-6
    seed: Annotated[int, Field(ge=0, description="Follows --seed; for the ranker none.")] = 0

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | ({} if self.ranker == "none" else {"seed": None})

    def worker_bytes(self, images: int) -> float:
        """A round's last step holds about four copies of the vector, of some 57 nodes an image."""
        return 5e8 + 1.5 * 4 * 8 * 57 * images

    def run(self, work: Work) -> None:
        graph = work.table("matching")
        ranks = self._rank(work, graph, work.table("features"))
        work.map("ranks", ranks, range(len(graph)), span=graph.span)

    def _rank(self, work: Work, graph: Table, images: Table) -> Callable[[int], Piece]:
        if self.ranker == "none":
            return partial(_random_ranks, self.seed, graph, images)
        starts = None
        if self.ranker != "p":
            q = work.iterate("q", Quadratic(graph, self.q_rounds, self.tolerance))[0]
            if self.ranker == "q":
                return partial(_q_ranks, graph, q)
            choose = partial(_start_nodes, self.start_share, graph, images, q)
            starts = work.once("starts", choose)[0]
        walk = PageRank(graph, self.pagerank_rounds, self.tolerance, starts)
        return partial(_ranks, graph, work.iterate("pagerank", walk)[0])


@dataclass(frozen=True)
class _PowerIteration:
    graph: Table
    most_rounds: int
    tolerance: float

    @property
    def blocks(self) -> int:
        return len(self.graph)

    @property
    def block_bytes(self) -> int:
        return bytes_in_memory(self.graph)

    @property
    def linked_nodes(self) -> float:
        """At least 1: one image alone has no matches, and all its ranks are then 0."""
        return max(self.graph.total("linked_nodes"), 1)


@dataclass(frozen=True)
class Quadratic(_PowerIteration):
    """Q: v ← (1 − γ)Wv + γ(Σv)e/N′, scaled to unit length; e marks the N′ linked nodes."""

    state_arrays: ClassVar[tuple[ArraySpec, ...]] = (EIGENVECTOR, EIGENVECTOR_SUM)

    def start(self) -> Arrays:
        return self._state((self.graph.read(DEGREE) > 0).astype(np.float64))

    def load(self, index: int) -> RowBlock:
        return RowBlock.read(self.graph, index)

    def apply(self, block: RowBlock, state: Arrays) -> Vector:
        spread = LINKAGE * float(state[EIGENVECTOR_SUM][0]) / self.linked_nodes
        return (1 - LINKAGE) * block.times(state[EIGENVECTOR]) + spread * (block.degrees > 0)

    def combine(self, state: Arrays, partials: Sequence[Vector]) -> tuple[Piece, bool]:
        following = self._state(np.concatenate(partials))
        step = float(np.linalg.norm(following[EIGENVECTOR] - state[EIGENVECTOR]))
        return Piece(following, {"residual": step}), step < self.tolerance

    @staticmethod
    def _state(vector: Vector) -> Arrays:
        vector /= np.linalg.norm(vector) or 1
        return {EIGENVECTOR: vector, EIGENVECTOR_SUM: vector.sum(keepdims=True)}


def _per_degree(ranks: Vector, degrees: Vector) -> Vector:
    return ranks / np.where(degrees > 0, degrees, 1)


@dataclass(frozen=True)
class PageRank(_PowerIteration):
    """v ← (1 − β)[(1 − γ)WD⁺v + γe/N′] + βu, from v = u, which is uniform on the start nodes.

    The state is D⁺v, so that a round moves one vector and each block keeps its own degrees.
    Without start nodes this is P, for which γ = 0 and u = e/N′.
    """

    starts: Unit | None

    state_arrays: ClassVar[tuple[ArraySpec, ...]] = (RANK_PER_DEGREE,)

    def start(self) -> Arrays:
        degrees = self.graph.read(DEGREE)
        if self.starts is None:
            return {RANK_PER_DEGREE: _per_degree((degrees > 0) / self.linked_nodes, degrees)}
        ranks = np.zeros(len(degrees))
        starts = self.starts.read(START_NODES)
        ranks[starts] = 1 / max(len(starts), 1)
        return {RANK_PER_DEGREE: _per_degree(ranks, degrees)}

    def load(self, index: int) -> tuple[RowBlock, Vector]:
        """Return the block, and the part of each step that does not depend on v."""
        block = RowBlock.read(self.graph, index)
        if self.starts is None:
            return block, np.where(block.degrees > 0, RESTART / self.linked_nodes, 0.0)
        constant = np.where(block.degrees > 0, (1 - RESTART) * LINKAGE / self.linked_nodes, 0.0)
        starts = self.starts.read(START_NODES)
        own = starts[(starts >= block.nodes.start) & (starts < block.nodes.stop)]
        constant[own - block.nodes.start] += RESTART / max(len(starts), 1)
        return block, constant

    def apply(self, block: tuple[RowBlock, Vector], state: Arrays) -> tuple[Vector, float]:
        rows, constant = block
        passed = state[RANK_PER_DEGREE]
        linkage = 0 if self.starts is None else LINKAGE
        ranks = (1 - RESTART) * (1 - linkage) * rows.times(passed) + constant
        change = ranks - passed[rows.nodes] * rows.degrees
        return _per_degree(ranks, rows.degrees), float(change @ change)

    def combine(
        self, state: Arrays, partials: Sequence[tuple[Vector, float]]
    ) -> tuple[Piece, bool]:
        step = sum(squared for _, squared in partials) ** 0.5
        following = {RANK_PER_DEGREE: np.concatenate([part for part, _ in partials])}
        return Piece(following, {"residual": step}), step < self.tolerance


def _start_nodes(share: float, graph: Table, images: Table, q: Unit) -> Piece:
    """Take each image's best node, and keep the best of those; ties follow the image's key."""
    scores, counts = q.read(EIGENVECTOR), graph.read(NODE_COUNT)
    bounds = offsets(counts)
    ids = np.flatnonzero(counts)
    best = np.array([bounds[i] + scores[bounds[i] : bounds[i + 1]].argmax() for i in ids], np.int64)
    order = np.lexsort((images.read(HASHES)[ids, 0], -scores[best]))
    chosen = best[order[: max(int(share * len(ids) + 0.5), 1)]]
    return Piece({START_NODES: np.sort(chosen[scores[chosen] > 0])})


def _random_ranks(seed: int, graph: Table, images: Table, index: int) -> Piece:
    counts = graph[index].read(NODE_COUNT)
    keys = key_hashes(images, range(index * graph.span, index * graph.span + len(counts)))
    draws = [1 - generator(key, seed).random(n) for key, n in zip(keys, counts, strict=True)]
    return Piece({NODE_COUNT: counts, RANK: np.concatenate(draws)})


def _q_ranks(graph: Table, q: Unit, index: int) -> Piece:
    ranks = q.read(EIGENVECTOR)[node_slice(graph, index)]
    return Piece({NODE_COUNT: graph[index].read(NODE_COUNT), RANK: ranks})


def _ranks(graph: Table, pagerank: Unit, index: int) -> Piece:
    passed = pagerank.read(RANK_PER_DEGREE)[node_slice(graph, index)]
    block = graph[index]
    return Piece({NODE_COUNT: block.read(NODE_COUNT), RANK: passed * block.read(DEGREE)})
