"""Stage: the kNN graph of candidates, searched within each image's neighbours.

Neighbours lie anywhere in the store. So a task takes images of consecutive places, which share
most of their neighbours, and fetches just those images' nodes, each in at most one request.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.graph.row_blocks import WIDE_GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.graph.shuffle import Records, ShufflePartition, shuffle
from findling.stages.lod import links as knn
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.io.chunks import read_rows
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, GEOMETRY
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT, PLACE
from findling.storage_schemas.schemas.spec import Array, Arrays

MIN_SPAN, MAX_SPAN = 512, 4096
"""Images in a task. The more there are, the more neighbours they share."""
MAX_TASK_NODES = 200_000
UNITS_PER_DIRECTORY = 256
IMAGES_AT_ONCE = 128
ROWS_A_PAIR = 1000
"""A pair of images holds at most 65,535 entries, so one with more rows than this is repeated."""


class Matching(Stage):
    """Link each candidate to those most like it, in its own image and in its neighbours."""

    name = "matching"
    version = 3
    inputs = ("features", "candidates", "neighbours")
    outputs = (*WIDE_GRAPH_ARRAYS, stored.CONFIDENCE, stored.AFFINITY, stored.MADE_FROM)

    entries: Annotated[int, Field(ge=1, le=64, description="Links of each candidate.")] = knn.LINKS
    block_images: Annotated[int, Field(ge=1, description="Images per row block.")] = 8192

    def run(self, ctx: StageContext) -> Table:
        candidates, neighbours = ctx.table("candidates"), ctx.table("neighbours")
        images = candidates.rows(stored.CANDIDATE_COUNT)
        lay_out, blocks = partial(_slots, ctx.images, candidates), spans(images, BLOCK_IMAGES)
        slots = ctx.map("slots", lay_out, blocks, span=BLOCK_IMAGES, scratch=True)
        gather, units = partial(_directory, slots), spans(len(slots), UNITS_PER_DIRECTORY)
        span = UNITS_PER_DIRECTORY * slots.span
        directory = ctx.map("directory", gather, units, span=span, scratch=True)

        row_bytes = 8 + 4 * neighbours[0].metadata.shapes[NEIGHBOURS.name][1]
        sources = [
            (partial(_read_lists, unit, ids), len(ids) * row_bytes)
            for unit, ids in zip(neighbours, spans(images, neighbours.span), strict=True)
        ]
        fitting = MAX_TASK_NODES * images // (candidates.rows(stored.CANDIDATE_BOX) + 1) + 1
        least = min(MIN_SPAN, images // 4 + 1)  # a small collection, too, keeps its workers busy
        places = spans(images, min(max(images // 32, least), MAX_SPAN, fitting))
        lists = shuffle(ctx, "byplace", _Lists, sources, places)
        link = partial(_link, self.entries, slots, directory)
        links = ctx.map("links", link, lists, scratch=True)

        sources_by_node = [
            (partial(_read_affinities, unit), 8 * unit.metadata.shapes[stored.AFFINITY.name][0])
            for unit in links
        ]
        row_blocks = spans(images, self.block_images)
        by_id = shuffle(ctx, "byid", _Affinities, sources_by_node, row_blocks)
        nodes = ctx.map("nodes", partial(_nodes, candidates), by_id, span=self.block_images)
        return build_graph(ctx, links, nodes, self.block_images, mirror=False)


def read_nodes(images: Table, candidates: Table, ids: range) -> list[Array]:
    """Return each image's nodes, as records."""
    sizes = images.per_image(GEOMETRY, ids)
    found = zip(candidates.each_image(knn.NODE_SPECS, ids), sizes, strict=True)
    return [knn.nodes_of({**image, GEOMETRY: size}) for image, size in found]


def _slots(images: Table, candidates: Table, ids: range) -> TaskOutput:
    nodes = [knn.as_bytes(own) for own in read_nodes(images, candidates, ids)]
    counts = np.array([len(own) for own in nodes])
    slots = np.zeros((len(ids), max(counts.max(), 1), nodes[0].shape[1]), np.uint8)
    for row, own in zip(slots, nodes, strict=True):
        row[: len(own)] = own
    return TaskOutput({stored.NODE_SLOTS: slots, NODE_COUNT: counts})


def _directory(slots: Table, units: range) -> TaskOutput:
    """Gather the shards' indexes, so that no task has to ask each shard for its own."""
    indexes = concurrently(lambda i: slots[i].shard(stored.NODE_SLOTS).index(), units)
    counts = concurrently(lambda i: slots[i].read(NODE_COUNT), units)
    arrays = {stored.SHARD_ENTRY: np.concatenate(indexes), NODE_COUNT: np.concatenate(counts)}
    return TaskOutput(arrays)


@dataclass(frozen=True)
class _Lists(Records):
    places: Array
    ids: Array
    neighbours: Array


def _read_lists(unit: Unit, ids: range) -> _Lists:
    return _Lists(unit.view(PLACE), np.array(ids, np.int32), unit.view(NEIGHBOURS))


def _fetch_nodes(slots: Table, directory: Table, ids: Array) -> Iterator[Array]:
    """Yield the nodes of sorted image ids, holding few at a time."""
    entries, counts = directory.at(stored.SHARD_ENTRY, ids), directory.at(NODE_COUNT, ids)
    for start in range(0, len(ids), IMAGES_AT_ONCE):
        some = slice(start, start + IMAGES_AT_ONCE)
        wanted = [
            (slots[index].shard(stored.NODE_SLOTS), entries[some][at])
            for index, at in slots.units_of(ids[some]).items()
        ]
        for row, count in zip(read_rows(wanted), counts[some], strict=True):
            yield knn.from_bytes(row[:count].copy())


def _link(
    count: int, slots: Table, directory: Table, partition: ShufflePartition[_Lists]
) -> TaskOutput:
    """Go by partner, so that each is read once and offered to all the images that list it."""
    lists = partition.read()  # by id
    searches = [knn.LinkSearch(nodes, count) for nodes in _fetch_nodes(slots, directory, lists.ids)]
    held = {image: search.nodes for image, search in zip(lists.ids.tolist(), searches, strict=True)}
    listed = np.column_stack([lists.ids, lists.neighbours])
    rows, ranks = np.nonzero(listed >= 0)
    by_partner = np.argsort(listed[rows, ranks], kind="stable")
    partners, starts = np.unique(listed[rows, ranks][by_partner], return_index=True)
    fetched = _fetch_nodes(slots, directory, np.setdiff1d(partners, lists.ids))

    confidences, log_sides = np.zeros((2, len(partners), knn.MAX_TARGETS), np.float32)
    for place, listers in enumerate(np.split(rows[by_partner], starts[1:])):
        partner = int(partners[place])
        targets = knn.targets_of(held[partner] if partner in held else next(fetched))
        confidences[place, : len(targets)] = targets["confidence"]
        log_sides[place, : len(targets)] = targets["log_side"]
        for row in listers if len(targets) else ():
            searches[row].offer(
                targets, place * knn.MAX_TARGETS, own_image=lists.ids[row] == partner
            )

    links = [search.links(confidences.ravel(), log_sides.ravel()) for search in searches]
    pairs = Pairs.join(list(map(partial(_as_pairs, partners), lists.ids, links)))
    by_node: Arrays = {
        stored.NODE_IMAGE: np.repeat(lists.ids, [len(own.affinity) for own in links]),
        stored.AFFINITY: np.concatenate([own.affinity for own in links]),
    }
    return TaskOutput({**pairs.arrays(), **by_node})


def _as_pairs(partners: Array, image: int, links: knn.Links) -> Pairs:
    rows, ranks = np.nonzero(links.targets >= 0)
    places, columns = np.divmod(links.targets[rows, ranks], knn.MAX_TARGETS)
    codes = rows // ROWS_A_PAIR * len(partners) + places
    order = np.argsort(codes, kind="stable")
    pairs, counts = np.unique(codes, return_counts=True)
    return Pairs(
        np.full(len(pairs), image, np.int32),
        partners[pairs % len(partners)].astype(np.int32),
        counts.astype(np.uint16),
        rows[order].astype(np.uint16),
        columns[order].astype(np.uint16),
        links.weights[rows, ranks][order].astype(np.float32),
    )


@dataclass(frozen=True)
class _Affinities(Records):
    images: Array
    values: Array


def _read_affinities(unit: Unit) -> _Affinities:
    return _Affinities(unit.view(stored.NODE_IMAGE), unit.view(stored.AFFINITY))


def _nodes(candidates: Table, partition: ShufflePartition[_Affinities]) -> TaskOutput:
    confidences = candidates.per_image(stored.CANDIDATE_CONFIDENCE, partition.keys)
    return TaskOutput(
        {
            NODE_COUNT: np.array([len(own) for own in confidences]),
            stored.CONFIDENCE: np.concatenate(confidences),
            stored.AFFINITY: partition.read().sorted().values,
            stored.MADE_FROM: np.array(candidates.per_image(stored.MADE_FROM, partition.keys)),
        },
        {"linked_images": sum(len(own) > 0 for own in confidences)},
    )
