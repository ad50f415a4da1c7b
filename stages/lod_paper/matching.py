"""Stages: find each image's neighbours, and match each pair of them once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.graph.neighbours import Neighbours
from findling.stages.graph.row_blocks import WIDE_GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.kernels.lod_paper.hough import Geometry
from findling.stages.lod_paper.affinity import LowRankDescriptors
from findling.stages.lod_paper.descriptors import has_basis, read_descriptors
from findling.stages.lod_paper.hough import geometry_of, match
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT
from findling.storage_schemas.schemas.lod_paper import PARTNERS, SUMMARY
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

SPAN, EXACT_SPAN = 64, 8
"""Images per task. Exact matching is much slower, so its tasks are smaller."""
VOTERS = 400
"""The most boxes of an image that vote in a pair, unless matching is exact."""


@dataclass(frozen=True)
class PaperNeighbours(Neighbours):
    """Find each image's neighbours by the cosine of their summaries."""

    vector: ClassVar[ArraySpec] = SUMMARY
    channels: ClassVar[int] = 4096

    count: Annotated[int, Field(ge=1, le=500, description="Neighbours per image.")] = 100


@dataclass(frozen=True)
class PaperMatching(Stage):
    """Keep the strongest Hough matches of each pair of neighbours, as a symmetric graph."""

    name: ClassVar[str] = "matching"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("descriptors", "neighbours")
    outputs: ClassVar[tuple[ArraySpec, ...]] = WIDE_GRAPH_ARRAYS

    entries: Annotated[int, Field(ge=1, le=5000, description="Matches kept per pair.")] = 1000
    block_images: Annotated[int, Field(ge=1, description="Images per row block.")] = 128

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        ratio = self.pairs_per_image(stages, images) / self.pairs_per_image(stages, sample)
        return Growth(ratio * (images / sample), bytes_per_image=ratio)

    def pairs_per_image(self, stages: Sequence[Stage], images: int) -> float:
        """Pairs an image. From all neighbours being mutual, it goes to half of them."""
        others = max(images - 1, 1)
        listed = min(next(s.count for s in stages if isinstance(s, PaperNeighbours)), others)
        mutual = (1 + listed / others) / 2
        return listed * (1 - mutual / 2)

    def run(self, ctx: StageContext) -> Table:
        nodes, neighbours = ctx.table("descriptors"), ctx.table("neighbours")
        share = partial(_partners, neighbours)
        units = range(len(neighbours))
        partners = ctx.map("partners", share, units, span=neighbours.span, scratch=True)
        tasks = spans(nodes.rows(NODE_COUNT), SPAN if has_basis(nodes[0]) else EXACT_SPAN)
        compute = partial(_match_span, self.entries, nodes, partners)
        return build_graph(
            ctx, ctx.map("pairs", compute, tasks, scratch=True), nodes, self.block_images
        )


def _partners(neighbours: Table, index: int) -> TaskOutput:
    """Assign each pair to one image. If both list each other, the parity of their ids decides."""
    listed = neighbours[index].read(NEIGHBOURS).copy()
    ids = np.broadcast_to(np.arange(len(listed))[:, None] + index * neighbours.span, listed.shape)
    may_defer = (listed >= 0) & ((ids < listed) == ((ids + listed) % 2 == 0))
    unit_of = listed // neighbours.span
    for other in np.unique(unit_of[may_defer]):
        asked = may_defer & (unit_of == other)
        theirs = neighbours[other].read(NEIGHBOURS)[listed[asked] % neighbours.span]
        listed[asked] = np.where((theirs == ids[asked][:, None]).any(axis=1), -1, listed[asked])
    return TaskOutput({PARTNERS: listed})


def _prepared(nodes: Table, ids: Array) -> Iterator[tuple[int, Geometry, Any]]:
    """Yield the id and geometry of each image that has nodes, and its descriptors in that order."""
    for index, places in nodes.units_of(ids).items():
        rows = (ids[places] % nodes.span).tolist()
        for row, regions, size, basis in read_descriptors(nodes[index], rows):
            geometry = geometry_of(regions.boxes, size)
            descriptors = regions if basis is None else LowRankDescriptors.of(regions, basis)
            yield index * nodes.span + row, geometry, descriptors.take(geometry.order)


def _match_span(entries: int, nodes: Table, partners: Table, ids: range) -> TaskOutput:
    """Match some images with their partners, reading and preparing each partner only once."""
    own = list(_prepared(nodes, np.array(ids)))
    listed = np.stack(partners.per_image(PARTNERS, ids))
    others = _prepared(nodes, np.setdiff1d(listed, [-1, *ids]))
    parts, voters = [], VOTERS if has_basis(nodes[0]) else np.inf
    for partner, their_geometry, theirs in chain(own, others):
        wants_it = (listed == partner).any(axis=1)
        for image, geometry, ours in own:
            if not wants_it[image - ids.start]:
                continue
            affinity = ours.affinity(theirs)
            rows, columns, weights = match(geometry, their_geometry, affinity, entries, voters)
            if len(weights):
                pair = (np.array([image]), np.array([partner]), np.array([len(weights)]))
                parts.append(Pairs(*pair, rows.astype("u2"), columns.astype("u2"), weights))
    return TaskOutput(Pairs.join(parts).arrays())
