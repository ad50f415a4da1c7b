"""Stages that make up the default method's graph at any size, with one planted object an image.

The planted nodes link to each other. One node of each image is a decoy: the head is surer of it,
but it links to clutter, so only the ranking can put the planted node first.
"""

from functools import lru_cache, partial

import numpy as np

from findling.stages.graph.row_blocks import Pairs, build_graph
from findling.stages.lod.matching import Matching
from findling.stages.protocol import Stage
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.lod import AFFINITY, CONFIDENCE, MADE_FROM
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput

NODES, LINKS = 25, 20
"""Nodes of an image, and links of a node: one to each of its image's neighbours."""
SPAN = 2048


@lru_cache(1)
def layout(images):
    """Return each image's planted node, its place on a ring, and the image at each place."""
    random = np.random.default_rng(0)
    places = random.permutation(images)
    return random.integers(0, NODES, images), places, np.argsort(places)


class Images(Stage):
    name, version, inputs, outputs = "features", 1, (), (HASHES,)

    count: int

    def run(self, ctx):
        return ctx.put("images", map(_images, spans(self.count, SPAN)), span=SPAN)


def _images(ids):
    hashes = np.random.default_rng(ids.start).integers(0, 2**63, (len(ids), 2))
    return TaskOutput({HASHES: hashes})


class Graph(Stage):
    name, version, inputs, outputs = "matching", 1, ("features",), Matching.outputs

    block_images: int = Matching.block_images

    def run(self, ctx):
        count, span = ctx.table("features").rows(HASHES), self.block_images
        pairs = ctx.map("pairs", partial(_pairs, count), spans(count, SPAN), scratch=True)
        nodes = ctx.map("nodes", partial(_nodes, count), spans(count, span), span=span)
        return build_graph(ctx, pairs, nodes, span, mirror=False)


def _nodes(count, ids):
    planted, rows = layout(count)[0][ids], np.arange(len(ids))
    confidences = np.tile(np.linspace(0.1, 0.01, NODES), (len(ids), 1))
    confidences[rows, planted], confidences[rows, planted - 1] = 0.5, 0.8
    return TaskOutput(
        {
            NODE_COUNT: np.full(len(ids), NODES),
            CONFIDENCE: confidences.ravel(),
            AFFINITY: np.ones(confidences.size),
            MADE_FROM: np.zeros(len(ids), np.uint64),
        }
    )


def _pairs(count, ids):
    """Neighbours are fixed steps apart on the ring, so their ids lie all over the collection."""
    planted, places, image_at = layout(count)
    steps = 1 + np.random.default_rng(1).choice(count - 1, LINKS, replace=False)
    images = np.repeat(ids, LINKS)
    partners = image_at[(places[ids][:, None] + steps).ravel() % count]
    random = np.random.default_rng([2, ids.start])
    columns = random.integers(0, NODES, (len(images), NODES), np.uint16)
    columns[np.arange(len(images)), planted[images]] = planted[partners]
    weights = 0.5 + random.random((len(ids), LINKS, NODES), np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    rows = np.tile(np.arange(NODES, dtype=np.uint16), len(images))
    counts = np.full(len(images), NODES)
    pairs = Pairs(images, partners, counts, rows, columns.ravel(), weights.ravel())
    return TaskOutput(pairs.arrays())
