"""Matches regions between neighbouring images.

Neighbours lie in every unit of the descriptors. So a task takes images of consecutive places,
which share most of their neighbours, and fetches just those rows, each in at most one request.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.graph.row_blocks import GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.graph.shuffle import Records, ShufflePartition, shuffle
from findling.stages.kernels.topk import strongest_entries
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.io.shards import read_rows
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT, PLACE
from findling.storage_schemas.schemas.lod import DESCRIPTORS, SHARD_ENTRY
from findling.storage_schemas.schemas.spec import Array, ArraySpec, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

MIN_SPAN, MAX_SPAN = 512, 4096
"""Images per task. The more, the more neighbours they share."""
UNITS_PER_DIRECTORY = 256
ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Matching(Stage):
    """Keep the strongest region matches of each pair of neighbours, as a symmetric graph."""

    name: ClassVar[str] = "matching"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("descriptors", "neighbours")
    outputs: ClassVar[tuple[ArraySpec, ...]] = GRAPH_ARRAYS

    entries: Annotated[int, Field(ge=1, le=1000, description="Matches kept per pair.")] = 20
    block_images: Annotated[int, Field(ge=1, description="Images per row block.")] = 8192

    def run(self, ctx: StageContext) -> Table:
        nodes, neighbours = ctx.table("descriptors"), ctx.table("neighbours")
        images, per_directory = nodes.rows(NODE_COUNT), UNITS_PER_DIRECTORY * nodes.span
        gather, units = partial(_directory, nodes), spans(len(nodes), UNITS_PER_DIRECTORY)
        directory = ctx.map("directory", gather, units, span=per_directory, scratch=True)

        row_bytes = 8 + 4 * neighbours[0].metadata.shapes[NEIGHBOURS.name][1]
        sources = [
            (partial(_read_lists, unit, ids), len(ids) * row_bytes)
            for unit, ids in zip(neighbours, spans(images, neighbours.span), strict=True)
        ]
        places = spans(images, min(max(images // 32, MIN_SPAN), MAX_SPAN))
        lists = shuffle(ctx, "byplace", _Lists, sources, places)
        match = partial(_match, self.entries, nodes, directory)
        return build_graph(
            ctx, ctx.map("pairs", match, lists, scratch=True), nodes, self.block_images
        )


@dataclass(frozen=True)
class _Lists(Records):
    places: Array
    ids: Array
    neighbours: Array


def _read_lists(unit: Unit, ids: range) -> _Lists:
    return _Lists(unit.view(PLACE), np.array(ids, np.int32), unit.view(NEIGHBOURS))


def _directory(nodes: Table, units: range) -> TaskOutput:
    """Gather the shards' indexes, so that no task has to ask each shard for its own."""
    indexes = concurrently(lambda index: nodes[index].shard(DESCRIPTORS).index(), units)
    counts = concurrently(lambda index: nodes[index].read(NODE_COUNT), units)
    return TaskOutput({SHARD_ENTRY: np.concatenate(indexes), NODE_COUNT: np.concatenate(counts)})


def _descriptors(nodes: Table, directory: Table, ids: Array) -> Iterator[Array]:
    """Yield the descriptors of sorted ids, holding few at a time."""
    entries, counts = directory.at(SHARD_ENTRY, ids), directory.at(NODE_COUNT, ids)
    for start in range(0, len(ids), ROWS_AT_ONCE):
        some = slice(start, start + ROWS_AT_ONCE)
        wanted = [
            (nodes[index].shard(DESCRIPTORS), entries[some][at])
            for index, at in nodes.units_of(ids[some]).items()
        ]
        yield from (row[:count] for row, count in zip(read_rows(wanted), counts[some], strict=True))


def _match(
    entries: int, nodes: Table, directory: Table, delivery: ShufflePartition[_Lists]
) -> TaskOutput:
    """Go by partner, so that each is read once and multiplied with all who list it."""
    lists = delivery.read()  # by id
    own = [described.copy() for described in _descriptors(nodes, directory, lists.ids)]
    own_counts = np.array([len(described) for described in own])
    images, ranks = np.nonzero(lists.neighbours >= 0)
    partners = lists.neighbours[images, ranks]
    by_partner = np.argsort(partners, kind="stable")
    partners, starts = np.unique(partners[by_partner], return_index=True)
    held = dict(zip(lists.ids.tolist(), own, strict=True))
    fetched = _descriptors(nodes, directory, np.setdiff1d(partners, lists.ids))

    def match(partner: int, ours: Array) -> Pairs:
        theirs = held[partner] if partner in held else next(fetched)
        # Whole numbers, so the products are exact, and equal from either side of a pair.
        stacked = np.concatenate([own[image] for image in ours]).astype(np.float32)
        products = stacked @ theirs.astype(np.float32).T
        kept = strongest_entries(products, offsets(own_counts[ours]), entries)
        return Pairs(lists.ids[ours], np.full(len(ours), partner, np.int32), *kept)

    matched = map(match, partners.tolist(), np.split(images[by_partner], starts[1:]))
    batches = iter(lambda: list(islice(matched, ROWS_AT_ONCE)), [])
    pairs = Pairs.join([Pairs.join(batch) for batch in batches])
    return TaskOutput(pairs.take(np.flatnonzero(pairs.counts)).arrays())
