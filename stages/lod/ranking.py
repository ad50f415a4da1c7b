"""Stage: ranks the candidates by power iteration on their graph, as LOD (Vo et al. 2021) does.

With A the row-normalised graph and c the head's confidences, it repeats x ← (1 − d)c + dAx. That
is personalised PageRank, divided by degree, so a candidate gains from links to good candidates and
not from being common.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from findling.stages.protocol import Doubles, PowerIteration, Stage, StageContext, Table
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.schemas.graph import NODE_COUNT, RANK
from findling.storage_schemas.schemas.lod import AFFINITY, CONFIDENCE, MADE_FROM, SUPPORT
from findling.storage_schemas.schemas.spec import Array, Arrays

DAMPING = 0.8
"""d: the share of a rank that comes from the links."""
ITERATIONS = 20


class Ranking(Stage):
    """Rank each candidate by how confident it is, and by how well its links are ranked."""

    name = "ranking"
    version = 3
    inputs = ("features", "matching")
    outputs = (NODE_COUNT, RANK, SUPPORT, AFFINITY, MADE_FROM)

    ranker: Annotated[
        Literal["lod", "none"], Field(description="lod: power iteration. none: random ranks.")
    ] = "lod"
    pagerank_rounds: Annotated[
        int, Field(ge=1, le=100_000, description="Most iterations of PageRank.")
    ] = ITERATIONS
    tolerance: Annotated[float, Field(ge=0, description="Stop once a step is shorter.")] = 1e-6
    seed: Annotated[int, Field(ge=0, description="Follows --seed; for the ranker none.")] = 0

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | ({} if self.ranker == "none" else {"seed": None})

    def worker_bytes(self, images: int) -> float:
        """Room for the vector twice, at some 57 nodes an image, and for the blocks being read."""
        return 7e8 + 2 * 8 * 57 * images

    def run(self, ctx: StageContext) -> Table:
        graph, nodes = ctx.table("matching"), ctx.table("matching", "nodes")
        if self.ranker == "none":
            # One step from random ranks, so that all else is as it would be.
            start = partial(_random_ranks, ctx.images, nodes, self.seed)
            return ctx.iterate("pagerank", PageRank(graph, 1, 0, nodes, start), span=graph.span)
        start = partial(_confidences, nodes)
        walk = PageRank(graph, self.pagerank_rounds, self.tolerance, nodes, start)
        return ctx.iterate("pagerank", walk, span=graph.span)


@dataclass(frozen=True)
class PageRank(PowerIteration):
    nodes: Table
    """`CONFIDENCE`, `AFFINITY` and `MADE_FROM`, in the graph's row blocks."""
    first_ranks: "partial[Array]"

    def start(self, index: int, part: Doubles) -> Sequence[float]:
        part[:] = self.first_ranks(index)
        return (0,)

    def constants(self, index: int) -> Array:
        return _confidences(self.nodes, index)

    def update(
        self, index: int, confidences: Array, totals: Doubles, old: Doubles, new: Doubles
    ) -> Sequence[float]:
        new *= DAMPING
        new += (1 - DAMPING) * confidences
        step = new - old
        return (float(step @ step),)

    def finish(self, index: int, part: Doubles, totals: Doubles) -> Arrays:
        support = (part - (1 - DAMPING) * _confidences(self.nodes, index)) / DAMPING
        copied = {spec: self.nodes[index].read(spec) for spec in (NODE_COUNT, AFFINITY, MADE_FROM)}
        return {**copied, RANK: part, SUPPORT: support.clip(0)}


def _confidences(nodes: Table, index: int) -> Array:
    return nodes[index].view(CONFIDENCE)


def _random_ranks(images: Table, nodes: Table, seed: int, index: int) -> Array:
    counts, first = nodes[index].read(NODE_COUNT), index * nodes.span
    keys = zip(key_hashes(images, range(first, first + len(counts))), counts, strict=True)
    return np.concatenate([1 - generator(key, seed).random(count) for key, count in keys])
