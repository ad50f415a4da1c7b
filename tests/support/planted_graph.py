"""Stages that make up a graph of any size, with one planted object in each image."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from findling.stages.graph.row_blocks import GRAPH_ARRAYS, Pairs, build_graph
from findling.stages.lod.matching import Matching
from findling.stages.protocol import Stage
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput

REGIONS, LISTED, ENTRIES = 32, 10, 20
"""An image lists 10 others and is listed by 10 more, so it has 20 neighbours."""
SPAN = 8192


@lru_cache(1)
def layout(images):
    """Return each image's planted region, its place on a ring, and the image at each place."""
    random = np.random.default_rng(0)
    places = random.permutation(images)
    return random.integers(0, REGIONS, images), places, np.argsort(places)


@dataclass(frozen=True)
class Images(Stage):
    name, version, inputs, outputs = "features", 1, (), (HASHES, NODE_COUNT)

    count: int

    def run(self, ctx):
        return ctx.put("images", map(_images, spans(self.count, SPAN)), span=SPAN)


def _images(ids):
    hashes = np.random.default_rng(ids.start).integers(0, 2**63, (len(ids), 2))
    return TaskOutput({HASHES: hashes, NODE_COUNT: np.full(len(ids), REGIONS)})


@dataclass(frozen=True)
class Graph(Stage):
    name, version, inputs, outputs = "matching", 1, ("features",), GRAPH_ARRAYS

    def run(self, ctx):
        images = ctx.table("features")
        count = images.rows(HASHES)
        pairs = ctx.map("pairs", partial(_pairs, count), spans(count, SPAN), scratch=True)
        return build_graph(ctx, pairs, images, Matching().block_images)


def _pairs(count, ids):
    """Neighbours are fixed steps apart on the ring, so their ids lie all over the collection.

    One entry of a pair joins the planted regions, and weighs twice as much on average.
    """
    planted, places, image_at = layout(count)
    steps = 1 + np.random.default_rng(1).choice((count - 1) // 2, LISTED, replace=False)
    images = np.repeat(ids, LISTED)
    partners = image_at[(places[ids][:, None] + steps).ravel() % count]
    random = np.random.default_rng([2, ids.start])
    first = (planted[images] * REGIONS + planted[partners]).astype(np.uint32)
    strides = random.integers(0, REGIONS**2, len(images), np.uint32) | 1  # odd, so no repeats
    positions = (
        first[:, None] + strides[:, None] * np.arange(ENTRIES, dtype=np.uint32)
    ) % REGIONS**2
    weights = random.integers(500, 1500, positions.shape, np.uint32)
    weights[:, 0] *= 2
    entries = np.sort(positions << 16 | weights, axis=1).ravel()
    rows, columns = np.divmod(entries >> 16, REGIONS)
    counts = np.full(len(images), ENTRIES)
    return TaskOutput(Pairs(images, partners, counts, rows, columns, entries & 0xFFFF).arrays())
