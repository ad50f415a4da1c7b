"""Stages: store each image's descriptors, find its neighbours, and match each such pair once."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.graph.neighbours import Neighbours
from findling.stages.graph.row_blocks import WIDE_GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.kernels.lod_paper.hough import Geometry, geometry_of, match
from findling.stages.lod_paper.affinity import LowRankDescriptors, Regions, on_grid, principal_basis
from findling.stages.lod_paper.proposals import block_regions
from findling.stages.protocol import Growth, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.common import CELL_COUNT
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT
from findling.storage_schemas.schemas.spec import Array, ArraySpec

ROWS_AT_ONCE = 16
SPAN, EXACT_SPAN = 64, 8
"""Images per task. Exact matching is much slower, so its tasks are smaller."""
VOTERS = 400
"""The most boxes of an image that vote in a pair, unless matching is exact."""


class PaperDescriptors(Stage):
    """Scale each image's RoI descriptors, and find the few directions in which they vary."""

    name = "descriptors"
    version = 2
    inputs = ("features", "proposals")
    outputs = (
        NODE_COUNT,
        stored.SEEN_SIZE,
        stored.SCALED_ACTIVATIONS,
        stored.SEEN_BOX,
        stored.BASIS,
    )

    components: Annotated[
        int, Field(ge=0, le=128, description="Directions kept an image; 0 matches exactly.")
    ] = 48

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        return ctx.map(
            "regions",
            partial(_describe, self.components),
            list(zip(features, ctx.table("proposals"), strict=True)),
            span=features.span,
            depends_on=lambda blocks: [block.metadata.digest for block in blocks],
        )


class PaperNeighbours(Neighbours):
    """Find each image's neighbours by the cosine of their summaries."""

    vector: ClassVar[ArraySpec] = stored.SUMMARY
    channels: ClassVar[int] = 4096

    count: Annotated[int, Field(ge=1, le=500, description="Neighbours per image.")] = 100


class PaperMatching(Stage):
    """Keep the strongest Hough matches of each pair of neighbours, as a symmetric graph."""

    name = "matching"
    version = 2
    inputs = ("descriptors", "neighbours")
    outputs = WIDE_GRAPH_ARRAYS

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
        tasks = spans(nodes.rows(NODE_COUNT), SPAN if _has_basis(nodes[0]) else EXACT_SPAN)
        compute = partial(_match_span, self.entries, nodes, partners)
        pairs = ctx.map("pairs", compute, tasks, scratch=True)
        return build_graph(ctx, pairs, nodes, self.block_images)


def _describe(components: int, blocks: tuple[Unit, Unit]) -> TaskOutput:
    """Pad each image's arrays, so that it can be read on its own."""
    features, proposals = blocks
    counts, cell_counts = proposals.read(NODE_COUNT), features.read(CELL_COUNT)
    channels = features.metadata.shapes[stored.ACTIVATIONS.name][1]
    cells = np.zeros((len(counts), cell_counts.max(initial=1), channels), np.float32)
    boxes = np.zeros((len(counts), counts.max(initial=1), 4), np.uint16)
    bases = np.zeros((*boxes.shape[:2], components), np.float16)
    for row, unscaled in enumerate(block_regions(features, proposals)):
        regions = unscaled.normalised()
        cells[row, : cell_counts[row]] = regions.cells.reshape(-1, channels)
        boxes[row, : counts[row]] = regions.boxes
        bases[row, : counts[row]] = principal_basis(regions, components)
    arrays = {
        NODE_COUNT: counts,
        stored.SEEN_SIZE: features.read(stored.SEEN_SIZE),
        stored.SCALED_ACTIVATIONS: cells,
        stored.SEEN_BOX: boxes,
    }
    return TaskOutput(arrays | ({stored.BASIS: bases} if components else {}))


def _has_basis(unit: Unit) -> bool:
    return stored.BASIS.name in unit.metadata.shapes


def read_descriptors(
    unit: Unit, rows: Sequence[int]
) -> Iterator[tuple[int, Regions, Array, Array | None]]:
    """Yield the row, regions, input size and basis of each image in `rows` that has a proposal."""
    counts, sizes = unit.read(NODE_COUNT), unit.read(stored.SEEN_SIZE)
    rows = [row for row in rows if counts[row]]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows[start : start + ROWS_AT_ONCE]
        cells, boxes = (unit.read(s, batch) for s in (stored.SCALED_ACTIVATIONS, stored.SEEN_BOX))
        bases = unit.read(stored.BASIS, batch).astype(np.float32) if _has_basis(unit) else None
        for place, row in enumerate(batch):
            regions = Regions(on_grid(cells[place], sizes[row]), boxes[place, : counts[row]])
            yield row, regions, sizes[row], None if bases is None else bases[place, : counts[row]]


def _partners(neighbours: Table, index: int) -> TaskOutput:
    """Assign each pair to one image. If both list each other, the parity of their ids decides."""
    listed = neighbours[index].read(NEIGHBOURS)
    ids = np.broadcast_to(np.arange(len(listed))[:, None] + index * neighbours.span, listed.shape)
    may_defer = (listed >= 0) & ((ids < listed) == ((ids + listed) % 2 == 0))
    unit_of = listed // neighbours.span
    for other in np.unique(unit_of[may_defer]):
        asked = may_defer & (unit_of == other)
        theirs = neighbours[other].read(NEIGHBOURS)[listed[asked] % neighbours.span]
        listed[asked] = np.where((theirs == ids[asked][:, None]).any(axis=1), -1, listed[asked])
    return TaskOutput({stored.PARTNERS: listed})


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
    listed = np.stack(partners.per_image(stored.PARTNERS, ids))
    others = _prepared(nodes, np.setdiff1d(listed, [-1, *ids]))
    parts, voters = [], VOTERS if _has_basis(nodes[0]) else np.inf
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
