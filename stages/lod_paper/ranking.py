"""Stage: rank the proposals by Q, PageRank or LOD, or by degree or file order as baselines."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.lod_paper.rankers import PageRank, Quadratic
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.errors import UsageError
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
from findling.storage_schemas.schemas.spec import ArraySpec, offsets
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

IterationCount = Annotated[int, Field(ge=1, le=100_000)]

NODES_PER_IMAGE = 800


@dataclass(frozen=True)
class PaperRanking(Stage):
    """Rank proposals by how well they match other well-matched proposals."""

    name: ClassVar[str] = "ranking"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("features", "matching", "proposals")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (NODE_COUNT, EIGENVECTOR, START_NODES, RANK)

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
        blocks, span = range(len(graph)), graph.span
        proposals = ctx.table("proposals")
        if self.ranker != "none" and not graph.total("entries"):
            raise UsageError(
                "No two images have proposals that match, so there is nothing to rank.",
                "Give at least two images that are not blank, or use --set ranking.ranker=none.",
            )
        if self.ranker == "degree":
            return ctx.map("ranks", _by_degree, list(graph), span=graph.span)
        if self.ranker == "none" and proposals.total("supplied"):
            return ctx.map("ranks", _in_order, list(proposals), span=proposals.span)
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


def _by_degree(block: Unit) -> TaskOutput:
    return TaskOutput({NODE_COUNT: block.read(NODE_COUNT), RANK: block.read(DEGREE)})


def _in_order(block: Unit) -> TaskOutput:
    counts = block.read(NODE_COUNT)
    ranks = np.concatenate([1 / np.arange(1, count + 1) for count in counts])
    return TaskOutput({NODE_COUNT: counts, RANK: ranks})
