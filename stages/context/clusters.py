"""Stage: rank the clusters, drop duplicates, and compute masks for the others' members."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.context import masks
from findling.stages.context.growth import cluster_rows, read_clusters
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput

_MIN_MEMBERS = 2
_COPIED = (
    arrays.CLUSTER_SEED,
    arrays.CLUSTER_HITS,
    arrays.MEMBER_HIT,
    arrays.MEMBER_SCORE,
    arrays.CLUSTER_SCORE,
)


@dataclass(frozen=True)
class Clusters(Stage):
    """Make a category of each cluster that does not repeat a better one."""

    name: ClassVar[str] = "clusters"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("verification",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        *_COPIED,
        arrays.CLUSTER_ROW,
        arrays.CLUSTER_CATEGORY,
        *arrays.FINDS,
    )

    overlap: Annotated[
        float, Field(ge=0, le=1, description="Hits that overlap more are the same.")
    ] = 0.2
    shared: Annotated[
        int, Field(ge=0, description="Clusters that share more hits are the same.")
    ] = 12

    def run(self, ctx: StageContext) -> Table:
        return ctx.once("ranking", partial(self._rank, ctx.table("verification")))

    def _rank(self, grown: Table) -> TaskOutput:
        order = np.argsort(-grown.read(arrays.CLUSTER_SCORE), kind="stable")
        positives = (grown.read(arrays.MEMBER_SCORE)[order] > 0).sum(axis=1)
        rows = cluster_rows(grown)[order]
        viable = np.flatnonzero(positives >= _MIN_MEMBERS)
        regions = map(masks.hit_regions, read_clusters(grown, rows[viable]))
        originals = np.fromiter(masks.find_originals(regions, self.overlap, self.shared), dtype=int)
        kept = viable[originals == np.arange(len(viable))]
        categories = np.full(len(rows), -1)
        categories[kept] = np.arange(len(kept))
        return TaskOutput(
            {
                **{spec: grown.read(spec)[order] for spec in _COPIED},
                arrays.CLUSTER_ROW: rows,
                arrays.CLUSTER_CATEGORY: categories,
                **_finds(grown, rows[kept]),
            },
            {"clusters": len(rows), "categories": len(kept)},
        )


def _finds(grown: Table, rows: Array) -> Arrays:
    places, scores, categories, boxes, shapes, bits = [], [], [], [], [], [np.zeros(0, np.uint8)]
    for category, cluster in enumerate(read_clusters(grown, rows)):
        for member in cluster.best_members():
            if member.score > 0:
                place = cluster.hits[member.hit]
                box, cells = masks.box_and_mask(place, masks.member_mask(place, member.maps))
                places.append(place)
                scores.append(member.score)
                categories.append(category)
                boxes.append(box)
                shapes.append(cells.shape)
                bits.append(np.packbits(cells))
    return {
        arrays.FIND_PLACE: np.array(places, dtype=np.int32).reshape(-1, 5),
        arrays.FIND_SCORE: np.array(scores),
        arrays.FIND_CATEGORY: np.array(categories, dtype=np.int32),
        arrays.FIND_BOX: np.array(boxes).reshape(-1, 4),
        arrays.FIND_MASK_SHAPE: np.array(shapes, dtype=np.int32).reshape(-1, 2),
        arrays.FIND_MASK_BITS: np.concatenate(bits),
    }
