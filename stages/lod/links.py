"""Links each candidate to the candidates most like it: one image's rows of the kNN graph."""

from typing import NamedTuple

import numpy as np

from findling.stages.boxes import pairwise_intersection
from findling.stages.lod.tiles import sides_in_patches, tile_side
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.spec import Array, Arrays

LINKS = 20
MAX_TARGETS, TARGET_CONFIDENCE = 64, 0.02
"""Only an image's best candidates can be linked to."""
OWN_IMAGE_PENALTY, TOUCHING_PENALTY = 0.3, 0.5
"""Taken from a cosine within one image; and instead, if the two boxes touch."""
TEMPERATURE = 0.1
SIZE_POWER = 0.5
"""A candidate that is smaller than its links is likely a part, and loses affinity by this power."""

NODE_SPECS = (
    stored.CANDIDATE_BOX,
    stored.CANDIDATE_CONFIDENCE,
    stored.CANDIDATE_TOKEN,
    stored.IMAGE_DEPTH,
)
_FIELDS = [("length", "<f4"), ("confidence", "<f4"), ("log_side", "<f4"), ("box", "<f4", (4,))]


def nodes_of(image: Arrays) -> Array:
    """Return an image's candidates as records. `image` holds `NODE_SPECS` and `GEOMETRY`."""
    tokens, boxes = image[stored.CANDIDATE_TOKEN], image[stored.CANDIDATE_BOX]
    nodes = np.zeros(len(tokens), [("token", "i1", tokens.shape[1:]), *_FIELDS])
    if len(nodes):
        width, height = image[GEOMETRY][:2].tolist()
        side = tile_side((width, height), int(image[stored.IMAGE_DEPTH]))
        nodes["token"], nodes["box"] = tokens, boxes
        nodes["length"] = np.maximum(np.linalg.norm(tokens.astype(np.float32), axis=1), 1)
        nodes["confidence"] = image[stored.CANDIDATE_CONFIDENCE]
        nodes["log_side"] = np.log(sides_in_patches(boxes, side) + 0.01)
    return nodes


def as_bytes(nodes: Array) -> Array:
    """Return (node, byte)."""
    return np.ascontiguousarray(nodes).view(np.uint8).reshape(len(nodes), nodes.itemsize)


def from_bytes(rows: Array) -> Array:
    channels = rows.shape[1] - np.dtype(_FIELDS).itemsize
    return np.ascontiguousarray(rows).view([("token", "i1", (channels,)), *_FIELDS])[:, 0]


def targets_of(nodes: Array) -> Array:
    """Return those of an image's nodes that others may link to. It always has its best."""
    confident = np.count_nonzero(nodes["confidence"] >= TARGET_CONFIDENCE)
    return nodes[: min(max(confident, 1), MAX_TARGETS)]


class Links(NamedTuple):
    targets: Array
    """(node, link): the numbers that `offer` gave; -1 past the last."""
    weights: Array
    """(node, link). Each row is a softmax of the cosines, and sums to 1."""
    affinity: Array
    """(node,)"""


class LinkSearch:
    """Keeps each node's best targets, as batches of them are offered."""

    def __init__(self, nodes: Array, links: int) -> None:
        self.nodes = nodes
        self._merits = np.full((len(nodes), links), -np.inf, np.float32)
        self._targets = np.full(self._merits.shape, -1, np.int32)
        self._ties = np.zeros(self._merits.shape, np.uint64)
        self._own, self._penalties = range(0), np.zeros((len(nodes), 0), np.float32)

    def offer(self, targets: Array, first: int, *, own_image: bool = False) -> None:
        """Offer targets, which are numbered from `first`."""
        from findling.stages.kernels.graph import merge_best

        # Whole numbers, so the products are exact in any order.
        merits = self.nodes["token"].astype(np.float32) @ targets["token"].astype(np.float32).T
        merits /= np.outer(self.nodes["length"], targets["length"])
        numbers = np.arange(first, first + len(targets), dtype=np.int32)
        if own_image:
            touch = pairwise_intersection(self.nodes["box"], targets["box"]) > 0
            self._penalties = np.where(touch, TOUCHING_PENALTY, OWN_IMAGE_PENALTY).astype("f4")
            self._own = range(first, first + len(targets))
            merits -= self._penalties
        ties = numbers.astype(np.uint64)
        merge_best(merits, numbers, ties, self._merits, self._targets, self._ties)

    def links(self, confidences: Array, log_sides: Array) -> Links:
        """The arguments are by the targets' numbers. At least one must have been offered."""
        targets, is_link = self._targets, self._targets >= 0
        weights = np.exp(self._merits / np.float32(TEMPERATURE))
        weights /= weights.sum(axis=1, keepdims=True)
        cosines = np.where(is_link, self._merits, 0)
        rows, places = np.nonzero((targets >= self._own.start) & (targets < self._own.stop))
        cosines[rows, places] += self._penalties[rows, targets[rows, places] - self._own.start]
        likeness = np.maximum(cosines.sum(axis=1) / is_link.sum(axis=1), 0.01)
        votes = weights * confidences[targets] ** 2
        usual_side = (votes * log_sides[targets]).sum(axis=1) / votes.sum(axis=1)
        shortfall = np.minimum(self.nodes["log_side"] - usual_side, 0)
        return Links(targets, weights, likeness * np.exp(SIZE_POWER * shortfall))
