"""Stage: rank the proposals as LOD does (Vo et al. 2021), or by Q, PageRank or a baseline alone.

Q is the leading eigenvector of the weight matrix W, and LOD is PageRank personalised by Q. Both are
found by power iteration. The start and the limit on iterations are part of the method: run to
convergence, PageRank would forget Q and come close to plain degree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from findling.stages.protocol import Doubles, PowerIteration, Stage, StageContext, Table
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.graph import DEGREE, NODE_COUNT, RANK
from findling.storage_schemas.schemas.lod_paper import BEST_KEY, BEST_NODE, BEST_SCORE, EIGENVECTOR
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, offsets
from findling.storage_schemas.units import TaskOutput, Unit

IterationCount = Annotated[int, Field(ge=1, le=100_000)]

NODES_PER_IMAGE = 800
LINKAGE = 1e-4
"""γ: the weight of a faint, implicit edge between every two linked nodes."""
RESTART = 1e-4
"""β: the chance of jumping back to a start node."""


class PaperRanking(Stage):
    """Rank proposals by how well they match other well-matched proposals."""

    name = "ranking"
    version = 3
    inputs = ("features", "matching", "proposals")
    outputs = (NODE_COUNT, EIGENVECTOR, stored.START_NODES, RANK)

    ranker: Annotated[
        Literal["none", "degree", "q", "p", "lod"],
        Field(description="lod, q, p, degree, or none: at random, or as in `proposals.file`."),
    ] = "lod"
    q_rounds: Annotated[IterationCount, Field(description="Most iterations of Q.")] = 100
    pagerank_rounds: Annotated[
        IterationCount, Field(description="Most iterations of PageRank.")
    ] = 100
    start_share: Annotated[
        float, Field(gt=0, le=1, description="Share of images whose best node starts PageRank.")
    ] = 0.1
    tolerance: Annotated[float, Field(ge=0, description="Stop once a step is shorter.")] = 1e-6
    seed: Annotated[int, Field(ge=0, description="Follows --seed; for the ranker none.")] = 0

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | ({} if self.ranker == "none" else {"seed": None})

    def worker_bytes(self, images: int) -> float:
        """Room for the vector twice, and for the blocks being read."""
        return 7e8 + 2 * 8 * NODES_PER_IMAGE * images

    def run(self, ctx: StageContext) -> Table:
        graph, images = ctx.table("matching"), ctx.table("features")
        if self.ranker == "none":
            blocks = list(zip(images, ctx.table("proposals"), strict=True))
            return ctx.map("ranks", partial(_unranked, self.seed), blocks, span=images.span)
        if not graph.total("entries"):
            raise UsageError(
                "No two images have proposals that match, so there is nothing to rank.",
                "Give at least two images that are not blank, or use --set ranking.ranker=none.",
            )
        if self.ranker == "degree":
            return ctx.map("ranks", partial(_ranked_by, DEGREE), list(graph), span=graph.span)
        linked, starts = graph.total("linked_nodes"), None
        if self.ranker != "p":
            quadratic = Quadratic(graph, self.q_rounds, self.tolerance, linked)
            q = ctx.iterate("q", quadratic, span=graph.span)
            if self.ranker == "q":
                return ctx.map("ranks", partial(_ranked_by, EIGENVECTOR), list(q), span=q.span)
            find = partial(_best_nodes, q, images, quadratic.first_nodes)
            best = ctx.map("best", find, range(len(q)), scratch=True)
            starts = ctx.once("starts", partial(_start_nodes, self.start_share, best))[0]
        walk = PageRank(graph, self.pagerank_rounds, self.tolerance, linked, starts)
        return ctx.iterate("pagerank", walk, span=graph.span)


@dataclass(frozen=True)
class Quadratic(PowerIteration):
    """Q: v ← (1 − γ)Wv + γ(Σv)e/N′, scaled to unit length; e marks the N′ linked nodes.

    The norm is known only after an iteration, so the next one does the scaling. The totals are
    the new entries' squared norm and sum, and δ·δ and δ·v for δ = new / (the last norm) − v.
    """

    linked_nodes: float

    def start(self, index: int, part: Doubles) -> Sequence[float]:
        part[:] = self.constants(index) > 0
        return part.sum(), part.sum(), 0, 0

    def update(
        self, index: int, degrees: Array, totals: Doubles, old: Doubles, new: Doubles
    ) -> Sequence[float]:
        norm = totals[0] ** 0.5
        new *= (1 - LINKAGE) / norm
        new[degrees > 0] += LINKAGE * totals[1] / norm / self.linked_nodes
        step = (new - old) / norm
        return np.square(new).sum(), new.sum(), np.square(step).sum(), (step * old).sum() / norm

    def residual(self, totals: Doubles) -> float:
        """Return |v′ − v| for v′ = (v + δ)/|v + δ|, in a form that is exact for small δ."""
        moved, along = totals[2:]
        norm = max(1 + 2 * along + moved, 1e-300) ** 0.5
        excess = (2 * along + moved) / (norm + 1)
        return float(max(moved - 2 * excess * along + excess**2, 0) ** 0.5 / norm)

    def finish(self, index: int, part: Doubles, totals: Doubles) -> Arrays:
        counts = self.graph[index].read(NODE_COUNT)
        return {NODE_COUNT: counts, EIGENVECTOR: part / totals[0] ** 0.5}


@dataclass(frozen=True)
class PageRank(PowerIteration):
    """v ← (1 − β)[(1 − γ)WD⁺v + γe/N′] + βu, from v = u, which is uniform on the start nodes.

    The vector is D⁺v, so that each block needs only its own degrees.
    Without start nodes this is P, for which u = e/N′ and γ = 0.
    """

    linked_nodes: float
    starts: Unit | None

    @cached_property
    def _start_nodes(self) -> Array | None:
        return self.starts.read(stored.START_NODES) if self.starts else None

    def _prior(self, index: int, degrees: Array) -> Array:
        """Return a block's entries of u."""
        if self._start_nodes is None:
            return (degrees > 0) / self.linked_nodes
        low, high = np.searchsorted(self._start_nodes, self.first_nodes[index : index + 2])
        own = self._start_nodes[low:high] - self.first_nodes[index]
        return np.bincount(own, minlength=len(degrees)) / len(self._start_nodes)

    def start(self, index: int, part: Doubles) -> Sequence[float]:
        degrees = self.constants(index)
        np.divide(self._prior(index, degrees), degrees, out=part, where=degrees > 0)
        return (0,)

    def update(
        self, index: int, degrees: Array, totals: Doubles, old: Doubles, new: Doubles
    ) -> Sequence[float]:
        linkage = LINKAGE if self.starts else 0
        walked = (1 - linkage) * new + linkage / self.linked_nodes * (degrees > 0)
        ranks = (1 - RESTART) * walked + RESTART * self._prior(index, degrees)
        np.divide(ranks, degrees, out=new, where=degrees > 0)
        return (np.square(ranks - old * degrees).sum(),)

    def finish(self, index: int, part: Doubles, totals: Doubles) -> Arrays:
        return {NODE_COUNT: self.graph[index].read(NODE_COUNT), RANK: part * self.constants(index)}


def _best_nodes(q: Table, images: Table, first_nodes: Array, index: int) -> TaskOutput:
    scores, counts = q[index].read(EIGENVECTOR), q[index].read(NODE_COUNT)
    bounds, rows = offsets(counts), np.flatnonzero(counts)
    best = np.array([bounds[i] + scores[bounds[i] : bounds[i + 1]].argmax() for i in rows], int)
    keys = key_hashes(images, range(index * q.span, index * q.span + len(counts)))[rows]
    nodes = first_nodes[index] + best
    return TaskOutput({BEST_NODE: nodes, BEST_SCORE: scores[best], BEST_KEY: keys})


def _start_nodes(share: float, best: Table) -> TaskOutput:
    """Keep the top `share` of the images' best nodes, breaking ties by the image's key."""
    scores = best.read(BEST_SCORE)
    chosen = np.lexsort((best.read(BEST_KEY), -scores))[: max(int(share * len(scores) + 0.5), 1)]
    nodes = best.read(BEST_NODE)[chosen[scores[chosen] > 0]]
    return TaskOutput({stored.START_NODES: np.sort(nodes)})


def _ranked_by(spec: ArraySpec, block: Unit) -> TaskOutput:
    return TaskOutput({NODE_COUNT: block.read(NODE_COUNT), RANK: block.read(spec)})


def _unranked(seed: int, blocks: tuple[Unit, Unit]) -> TaskOutput:
    """Keep supplied boxes in their order, and put the network's in a random one."""
    images, proposals = blocks
    counts, is_supplied = proposals.read(NODE_COUNT), proposals.metadata.stats["supplied"]
    ranks = [
        1 / np.arange(1, count + 1) if is_supplied else 1 - generator(key, seed).random(count)
        for key, count in zip(images.read(HASHES)[:, 0], counts, strict=True)
    ]
    return TaskOutput({NODE_COUNT: counts, RANK: np.concatenate(ranks)})
