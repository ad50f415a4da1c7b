"""Matches regions between neighbouring images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.kernels.topk import strongest_entries
from findling.stages.lod.graph import GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.protocol import Stage, Work
from findling.storage_schemas.lod_arrays import DESCRIPTORS, NEIGHBOURS, NODE_COUNT
from findling.storage_schemas.spec import Array, ArraySpec, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Piece, Unit

LEAST_SPAN = 512
"""Every task reads most of a small collection's descriptors, so it pays to have few tasks."""
ROWS_WORTH_A_WHOLE_READ = 0.1


@dataclass(frozen=True)
class Matching(Stage):
    """Keep the strongest region matches of each pair of neighbours, as a symmetric graph."""

    name: ClassVar[str] = "matching"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("descriptors", "neighbours")
    outputs: ClassVar[tuple[ArraySpec, ...]] = GRAPH_ARRAYS

    entries: Annotated[int, Field(ge=1, le=1000, description="Matches kept per pair.")] = 20
    # Large, because a round of ranking costs a task per block.
    block_images: Annotated[int, Field(ge=1, description="Images per row block.")] = 8192

    def run(self, work: Work) -> None:
        nodes = work.table("descriptors")
        match = partial(_match_span, self.entries, nodes, work.table("neighbours"))
        units = spans(nodes.rows(NODE_COUNT), max(nodes.span, LEAST_SPAN))
        pairs = work.map("pairs", match, units, scratch=True)
        build_graph(work, pairs, nodes, self.block_images)


def _descriptors(unit: Unit, rows: Array) -> list[Array]:
    counts = unit.read(NODE_COUNT)
    is_most = len(rows) > ROWS_WORTH_A_WHOLE_READ * len(counts)
    padded = unit.read(DESCRIPTORS)[rows] if is_most else unit.read(DESCRIPTORS, rows)
    return [slots[:count] for slots, count in zip(padded, counts[rows], strict=True)]


def _each_with_descriptors(nodes: Table, ids: Array) -> Iterator[tuple[int, Array]]:
    """Yield sorted ids with their descriptors, holding one unit's at a time."""
    for index in np.unique(ids // nodes.span):
        within = ids[ids // nodes.span == index]
        yield from zip(within, _descriptors(nodes[index], within % nodes.span), strict=True)


def _match_span(entries: int, nodes: Table, neighbours: Table, ids: range) -> Piece:
    """Go by partner, so that each partner is read once and multiplied with all who list it."""
    own = [d.astype(np.float32) for _, d in _each_with_descriptors(nodes, np.array(ids))]
    listed = np.stack(neighbours.per_image(NEIGHBOURS, ids))
    images, ranks = np.nonzero(listed >= 0)
    partners = listed[images, ranks]
    by_partner = np.argsort(partners, kind="stable")
    partners, starts = np.unique(partners[by_partner], return_index=True)
    listers = np.split(images[by_partner], starts[1:])
    parts = []
    for (partner, theirs), ours in zip(
        _each_with_descriptors(nodes, partners), listers, strict=False
    ):
        # Whole numbers, so the products are exact, and equal from either side of a pair.
        products = np.concatenate([own[image] for image in ours]) @ theirs.astype(np.float32).T
        blocks = offsets(np.array([len(own[image]) for image in ours]))
        kept = strongest_entries(products, blocks, entries)
        parts.append(Pairs(ours + ids.start, np.full(len(ours), partner), *kept))
    pairs = Pairs.join(parts)
    return Piece(pairs.take(np.flatnonzero(pairs.counts)).arrays())
