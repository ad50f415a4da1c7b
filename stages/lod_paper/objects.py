"""Selects each image's objects from its ranked proposals."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.boxes import pairwise_iou
from findling.stages.instances import Instances
from findling.stages.lod_paper.features import FeatureNetwork, PaperFeatures
from findling.stages.lod_paper.proposals import block_regions
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas.common import BOX, OBJECT_ARRAYS
from findling.storage_schemas.schemas.graph import NODE_COUNT, RANK
from findling.storage_schemas.schemas.lod_paper import NODE_BOX, NODE_GROUP, TOP_RANK
from findling.storage_schemas.schemas.spec import Array, pack, split


class PaperObjects(Stage):
    """Walk the proposals by rank, keeping those that overlap little and start a new group."""

    name = "objects"
    version = 2
    inputs = ("features", "proposals", "ranking")
    outputs = OBJECT_ARRAYS

    overlap: Annotated[float, Field(ge=0, le=1, description="Most IoU of two objects.")] = 0.3
    most: Annotated[int, Field(ge=1, le=100, description="M: objects an image.")] = 100

    def run(self, ctx: StageContext) -> Table:
        features, _, ranks = tables = [ctx.table(name) for name in self.inputs]
        tops = ctx.map("tops", _top_ranks, list(ranks), scratch=True)
        mean_top_rank = tops.total("sum") / max(tops.total("ranked"), 1) or 1.0
        network = ctx.stage(PaperFeatures).networks[0]
        find, span = partial(self._find, network, mean_top_rank, tables), features.span
        return ctx.map("objects", find, spans(ranks.rows(NODE_COUNT), span), span=span)

    def _find(
        self, network: FeatureNetwork, mean_top_rank: float, tables: list[Table], ids: range
    ) -> TaskOutput:
        """Select, embed and score a block's objects. A rank of `mean_top_rank` scores ½."""
        features, proposals, ranking = tables
        index, images = ids.start // features.span, []
        for regions, nodes, ranks in zip(
            block_regions(features[index], proposals[index]),
            proposals.each_image([NODE_BOX, NODE_GROUP], ids),
            ranking.per_image(RANK, ids),
            strict=True,
        ):
            kept = self.select(nodes[NODE_BOX], nodes[NODE_GROUP], ranks)
            embeddings = np.zeros((0, network.summary_channels), np.float32)
            if len(kept):
                embeddings = network.embed(regions.take(kept).with_margins().descriptors())
            scores = ranks[kept] / (ranks[kept].astype(np.float64) + mean_top_rank)
            boxes = nodes[NODE_BOX][kept]
            images.append(Instances(boxes, scores, [None] * len(kept), embeddings).to_arrays())
        arrays = pack(images)
        return TaskOutput(arrays, {"objects": len(arrays[BOX])})

    def select(self, boxes: Array, groups: Array, ranks: Array) -> Array:
        """Greedy non-maximum suppression (NMS) that also keeps at most one proposal per group.

        Return the indices of the kept proposals, best first. Ties go to the earlier one.
        """
        boxes = boxes.astype(np.float64)
        remaining, kept = np.argsort(-ranks, kind="stable"), list[int]()
        while len(remaining) and len(kept) < self.most:
            best, remaining = remaining[0], remaining[1:]
            kept.append(best)
            is_apart = pairwise_iou(boxes[best, None], boxes[remaining])[0] <= self.overlap
            remaining = remaining[is_apart & (groups[remaining] != groups[best])]
        return np.array(kept, np.int64)


def _top_ranks(block: Unit) -> TaskOutput:
    ranks = split(block.read(RANK), block.read(NODE_COUNT))
    tops = np.array([image.max(initial=0) for image in ranks], np.float64)
    return TaskOutput({TOP_RANK: tops}, {"sum": tops.sum(), "ranked": int(np.count_nonzero(tops))})
