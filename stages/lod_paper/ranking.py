"""Stage: rank the proposals by Q, PageRank or LOD, or by degree or file order as baselines."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from findling.stages.graph import ranking
from findling.stages.protocol import StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.graph import DEGREE, NODE_COUNT, RANK
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

NODES_PER_IMAGE, DEFAULT_NODES_PER_IMAGE = 800, 57


@dataclass(frozen=True)
class PaperRanking(ranking.Ranking):
    """Rank proposals by how well they match other well-matched proposals."""

    inputs: ClassVar[tuple[str, ...]] = (*ranking.Ranking.inputs, "proposals")

    ranker: Annotated[
        Literal["none", "degree", "q", "p", "lod"],
        Field(description="lod, q, p, degree, or none: at random, or as in `proposals.file`."),
    ] = "lod"  # type: ignore[assignment]
    q_rounds: Annotated[ranking.Limit, Field(description="Most iterations of Q.")] = 100

    def worker_bytes(self, images: int) -> float:
        return super().worker_bytes(images * NODES_PER_IMAGE // DEFAULT_NODES_PER_IMAGE)

    def run(self, ctx: StageContext) -> Table:
        graph, proposals = ctx.table("matching"), ctx.table("proposals")
        if self.ranker != "none" and not graph.total("entries"):
            raise UsageError(
                "No two images have proposals that match, so there is nothing to rank.",
                "Give at least two images that are not blank, or use --set ranking.ranker=none.",
            )
        if self.ranker == "degree":
            return ctx.map("ranks", _by_degree, list(graph), span=graph.span)
        if self.ranker == "none" and proposals.total("supplied"):
            return ctx.map("ranks", _in_order, list(proposals), span=proposals.span)
        return super().run(ctx)


def _by_degree(block: Unit) -> TaskOutput:
    return TaskOutput({NODE_COUNT: block.read(NODE_COUNT), RANK: block.read(DEGREE)})


def _in_order(block: Unit) -> TaskOutput:
    counts = block.read(NODE_COUNT)
    ranks = np.concatenate([1 / np.arange(1, count + 1) for count in counts])
    return TaskOutput({NODE_COUNT: counts, RANK: ranks})
