"""Approximate kNN search with Faiss's inverted file (IVF), in which no process holds all vectors.

K-means splits the vectors into *lists*, and a query searches only the lists nearest to it. Similar
lists are put side by side, which gives every image a *place*, and the vectors are stored by place
in *shards*. One task answers a shard's queries, which mostly need the same few other shards.
"""

from dataclasses import dataclass
from functools import partial

import faiss
import numpy as np
from faiss.contrib import ivf_tools
from scipy.cluster import hierarchy

from findling.stages.graph.shuffle import Records, ShufflePartition, shuffle
from findling.stages.protocol import StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas import graph as stored
from findling.storage_schemas.schemas.common import CLASS_TOKEN, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.graph import NEIGHBOUR_COSINE, NEIGHBOURS, PLACE
from findling.storage_schemas.schemas.spec import Array, offsets

SAMPLES_PER_LIST = 32
SAMPLE_BYTES = 400e6
KMEANS_ITERATIONS = 8


def list_count(images: int, channels: int) -> int:
    return max(1, int(min(2 * images**0.5, SAMPLE_BYTES / (4 * channels * SAMPLES_PER_LIST))))


@dataclass(frozen=True)
class _Placed(Records):
    places: Array
    ids: Array
    vectors: Array


@dataclass(frozen=True)
class _Found(Records):
    ids: Array
    places: Array
    neighbours: Array
    cosines: Array


def search_lists(ctx: StageContext, tokens: Table, count: int, probes: int) -> Table:
    """Search `probes` lists for each image. `tokens` has `CLASS_TOKEN` and `HASHES`, by id."""
    images, span = tokens.rows(HASHES), tokens.span
    channels = tokens[0].metadata.shapes[CLASS_TOKEN.name][1]
    lists, ranges = list_count(images, channels), spans(images, span)
    draw = partial(_sample, SAMPLES_PER_LIST * lists / images)
    sample = ctx.map("sample", draw, list(tokens), scratch=True)
    centres = ctx.once("lists", partial(_centres, lists, sample), scratch=True)[0]
    assigned = ctx.map("assign", partial(_assign, centres), list(tokens), span=span, scratch=True)
    order = ctx.once("places", partial(_places, centres, assigned), scratch=True)[0]

    placed = [
        (partial(_read_placed, order, unit, ids), len(ids) * (channels + 8))
        for unit, ids in zip(tokens, ranges, strict=True)
    ]
    partitions = shuffle(ctx, "byplace", _Placed, placed, ranges)
    shards = ctx.map("shelves", _store_shard, partitions, span=span, scratch=True)
    search = partial(_search, count, probes, centres, order, shards)
    answers = ctx.map("probe", search, range(len(shards)), scratch=True)

    found = [(partial(_read_found, unit), span * (6 * count + 8)) for unit in answers]
    return ctx.map("search", _by_id, shuffle(ctx, "byid", _Found, found, ranges), span=span)


def _sample(share: float, unit: Unit) -> TaskOutput:
    vectors, hashes = unit.read(CLASS_TOKEN), unit.read(HASHES)
    chosen = (hashes[:, 0] / 2.0**64 < share) & vectors.any(axis=1)
    return TaskOutput({CLASS_TOKEN: vectors[chosen], HASHES: hashes[chosen]})


def _centres(lists: int, sample: Table) -> TaskOutput:
    vectors = l2_normalise(sample.read(CLASS_TOKEN)[np.argsort(sample.read(HASHES)[:, 0])])
    if min(lists, len(vectors)) < 2:
        return TaskOutput({stored.LIST_CENTRES: np.zeros((1, vectors.shape[1]))})
    options = {"niter": KMEANS_ITERATIONS, "spherical": True, "min_points_per_centroid": 1}
    kmeans = faiss.Kmeans(vectors.shape[1], min(lists, len(vectors)), **options)
    kmeans.train(vectors)
    del vectors
    side_by_side = hierarchy.leaves_list(hierarchy.linkage(kmeans.centroids, "ward"))
    return TaskOutput({stored.LIST_CENTRES: np.asarray(kmeans.centroids)[side_by_side]})


def _quantiser(centres: Unit) -> faiss.IndexFlatIP:
    vectors = centres.read(stored.LIST_CENTRES)
    quantiser = faiss.IndexFlatIP(vectors.shape[1])
    quantiser.add(vectors)
    return quantiser


def _assign(centres: Unit, unit: Unit) -> TaskOutput:
    """Give each vector its nearest list. Zero vectors go past the last, where no query looks."""
    quantiser, vectors = _quantiser(centres), unit.read(CLASS_TOKEN)
    nearest = quantiser.assign(l2_normalise(vectors), 1)[:, 0]
    lists = np.where(vectors.any(axis=1), nearest, quantiser.ntotal)
    return TaskOutput({stored.LIST: lists, HASHES: unit.read(HASHES)})


def _places(centres: Unit, assigned: Table) -> TaskOutput:
    """Order the images by list, and within a list by key, so that no tie depends on ids."""
    lists = assigned.read(stored.LIST)
    keys = np.concatenate(list(assigned.stream(lambda unit: unit.read(HASHES)[:, 0].copy())))
    places = np.zeros(len(assigned) * assigned.span, np.int32)
    places[np.lexsort((keys, lists))] = np.arange(len(lists))
    sizes = np.bincount(lists, minlength=centres.metadata.shapes[stored.LIST_CENTRES.name][0] + 1)
    by_unit = places.reshape(-1, assigned.span)
    return TaskOutput({stored.PLACES_BY_UNIT: by_unit, stored.LIST_STARTS: offsets(sizes)[:-1]})


def _read_placed(order: Unit, unit: Unit, ids: range) -> _Placed:
    span = order.metadata.shapes[stored.PLACES_BY_UNIT.name][1]
    places = order.read(stored.PLACES_BY_UNIT, [ids.start // span])[0, : len(ids)]
    return _Placed(places, np.array(ids, np.int32), unit.view(CLASS_TOKEN))


def _store_shard(partition: ShufflePartition[_Placed]) -> TaskOutput:
    placed = partition.read().sorted()
    return TaskOutput({stored.IMAGE_ID: placed.ids, CLASS_TOKEN: placed.vectors})


def _search(
    count: int, probes: int, centres: Unit, order: Unit, shards: Table, index: int
) -> TaskOutput:
    quantiser, starts = _quantiser(centres), order.read(stored.LIST_STARTS)
    span, (ids, vectors) = shards.span, _read_shard(shards[index])
    places, queries = np.arange(len(ids)) + index * span, l2_normalise(vectors)
    probed = quantiser.assign(queries, min(probes, quantiser.ntotal))
    probed[places >= starts[-1]] = -1
    wanted = np.intersect1d(probed, np.flatnonzero(np.diff(starts)))
    ends = zip(starts[wanted] // span, (starts[wanted + 1] - 1) // span, strict=True)
    others = sorted({other for first, last in ends for other in range(first, last + 1)})

    best = faiss.ResultHeap(len(ids), count + 1, keep_max=True)  # each may find itself
    for other, (their_ids, vectors) in zip(others, shards.stream(_read_shard, others), strict=True):
        their_places = np.arange(len(their_ids)) + other * span
        lists = np.searchsorted(starts, their_places, side="right") - 1
        rows = np.flatnonzero(np.isin(lists, wanted))
        inverted = faiss.IndexIVFFlat(
            quantiser, quantiser.d, quantiser.ntotal, faiss.METRIC_INNER_PRODUCT
        )
        inverted.nprobe = probed.shape[1]
        labels = their_places[rows] << 32 | their_ids[rows]  # Faiss breaks ties by label
        ivf_tools.add_preassigned(inverted, l2_normalise(vectors[rows]), lists[rows], labels)
        here = np.where((probed >= lists[0]) & (probed <= lists[-1]), probed, -1)
        asking = np.flatnonzero((here >= 0).any(axis=1))
        found = ivf_tools.search_preassigned(inverted, queries[asking], count + 1, here[asking])
        best.add_result_subset(asking, *found)
    best.finalize()

    neighbours = np.where(best.I < 0, -1, best.I & 0xFFFFFFFF)
    kept = np.argsort(neighbours == ids[:, None], axis=1, kind="stable")[:, :count]
    neighbours, cosines = (np.take_along_axis(both, kept, 1) for both in (neighbours, best.D))
    results = {NEIGHBOURS: neighbours, NEIGHBOUR_COSINE: np.where(neighbours < 0, 0, cosines)}
    return TaskOutput({stored.IMAGE_ID: ids, PLACE: places, **results})


def _read_shard(unit: Unit) -> tuple[Array, Array]:
    return unit.view(stored.IMAGE_ID), unit.view(CLASS_TOKEN)


def _read_found(unit: Unit) -> _Found:
    return _Found(*map(unit.view, (stored.IMAGE_ID, PLACE, NEIGHBOURS, NEIGHBOUR_COSINE)))


def _by_id(partition: ShufflePartition[_Found]) -> TaskOutput:
    rows = partition.read().sorted()
    arrays = {PLACE: rows.places, NEIGHBOURS: rows.neighbours, NEIGHBOUR_COSINE: rows.cosines}
    return TaskOutput(arrays)
