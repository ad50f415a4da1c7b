"""Chooses the region proposals that become the nodes of the graph."""

from collections.abc import Sequence

import numpy as np

from findling.stages.sampling import generator
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES
from findling.storage_schemas.schemas.spec import Array, Arrays, pack, split
from findling.storage_schemas.units import TaskOutput, Unit


def seen_boxes(boxes: Array, full_size: Array, seen_size: Array) -> Array:
    """Convert boxes from full-size pixels to whole pixels of the network's input."""
    scale = np.tile(seen_size / np.maximum(full_size, 1), 2)
    return np.asarray(np.floor(boxes * scale + 0.5), np.int64)


def sampled(most: int, seed: int, block: Unit) -> TaskOutput:
    """Keep at most `most` boxes per image: the whole-image box and a uniform sample of the rest."""
    counts = block.read(stored.FOUND_COUNT)
    images = []
    for boxes, groups, seen, full, key in zip(
        split(block.read(stored.FOUND_BOX), counts),
        split(block.read(stored.FOUND_GROUP), counts),
        block.read(stored.SEEN_SIZE),
        block.read(GEOMETRY)[:, :2],
        block.read(HASHES)[:, 0],
        strict=True,
    ):
        is_whole = (boxes == [0, 0, *seen]).all(axis=1)
        draws = np.where(is_whole, -1, generator(key, seed).random(len(boxes)))
        kept = np.sort(np.argsort(draws)[:most])
        pixels = np.rint(boxes[kept] * np.tile(full / np.maximum(seen, 1), 2))
        images.append({stored.NODE_BOX: pixels, stored.NODE_GROUP: groups[kept]})
    return _node_output(images)


def supplied(most: int, block: Unit, given: Sequence[Array]) -> TaskOutput:
    """Clip each image's given boxes, drop repeats and those under 2 input pixels, and cap them."""
    images = []
    sizes = zip(block.read(GEOMETRY)[:, :2], block.read(stored.SEEN_SIZE), strict=True)
    for boxes, (full, seen) in zip(given, sizes, strict=True):
        clipped = boxes.clip(0, np.tile(full, 2)).astype(np.float32)
        whole = seen_boxes(clipped, full, seen)
        first = np.sort(np.unique(whole, axis=0, return_index=True)[1])
        kept = first[(whole[first, 2:] - whole[first, :2]).min(axis=1) >= 2][:most]
        images.append({stored.NODE_BOX: clipped[kept], stored.NODE_GROUP: np.arange(len(kept))})
    return _node_output(images, is_supplied=True)


def _node_output(images: Sequence[Arrays], is_supplied: bool = False) -> TaskOutput:
    arrays = pack(images)
    return TaskOutput(arrays, {"nodes": len(arrays[stored.NODE_BOX]), "supplied": is_supplied})
