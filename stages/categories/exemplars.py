"""Samples exemplars: a few objects of each category, by which a later run recognises it.

An exemplar is identified by its file's content hash and its box, so it survives changes of
settings, method and file name. It is lost if the image itself changes.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import pairwise_iou
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas import categories as stored
from findling.storage_schemas.schemas.common import BOX, HASHES, OBJECT_COUNT, SCORE
from findling.storage_schemas.schemas.spec import Array, Arrays, offsets
from findling.storage_schemas.tables import Table, spans

PER_GROUP = 200
SAME_OBJECT_IOU = 0.5
NOT_FOUND = -2
"""The group of a exemplar that is no longer found."""

_CONFIDENT = 1_000_000
"""The weight of an object at or above the label score. Others weigh 1, so they barely count."""
_UNITS_AT_ONCE = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_OBJECT = np.dtype(
    [("group", "i4"), ("weight", "i8"), ("priority", "u8"), ("content", "u8"), ("box", "f4", 4)]
)


@dataclass(frozen=True)
class ObjectScan:
    sample: Array
    """Up to `PER_GROUP` objects of each group, as `_OBJECT` records sorted by group."""
    weights: NDArray[np.int64]
    """(1 + groups,): the total weight of the ungrouped objects, then that of each group."""
    current_groups: NDArray[np.int64]
    """The group that each earlier exemplar is in now, or `NOT_FOUND`."""

    @property
    def groups(self) -> int:
        return len(self.weights) - 1

    def exemplars(self, ids: Array) -> Arrays:
        """Return the sample, weighted to stand for whole groups. `ids` maps group to category."""
        rows, weights = self.sample["group"] + 1, self.sample["weight"]
        scale = self.weights[rows] / np.bincount(rows, weights)[rows]
        return {
            stored.EXEMPLAR_CONTENT: self.sample["content"],
            stored.EXEMPLAR_BOX: self.sample["box"],
            stored.EXEMPLAR_CATEGORY: np.append(-1, ids)[rows],
            stored.EXEMPLAR_WEIGHT: weights * scale / _CONFIDENT,
        }


def scan_objects(
    images: Table, objects: Table, groups: Table, label_score: float, earlier: Arrays
) -> ObjectScan:
    """Stream over all the objects to sample new exemplars, and match `earlier` ones by IoU."""
    sample, weights = np.zeros(0, _OBJECT), np.zeros(1, np.int64)
    order = np.argsort(earlier[stored.PAST_CONTENT], kind="stable")
    contents, boxes = earlier[stored.PAST_CONTENT][order], earlier[stored.PAST_BOX]
    current_groups = np.full(len(contents), NOT_FOUND)
    read = partial(_read, images, objects, groups, label_score)
    units = spans(objects.rows(OBJECT_COUNT), objects.span)
    batches = (units[some.start : some.stop] for some in spans(len(units), _UNITS_AT_ONCE))
    for found, files, starts in chain.from_iterable(concurrently(read, each) for each in batches):
        firsts, lasts = (np.searchsorted(contents, files, side) for side in ("left", "right"))
        for row in np.flatnonzero((lasts > firsts) & (np.diff(starts) > 0)):
            own, wanted = found[starts[row] : starts[row + 1]], order[firsts[row] : lasts[row]]
            iou = pairwise_iou(boxes[wanted], own["box"])
            is_there = iou.max(axis=1) >= SAME_OBJECT_IOU
            current_groups[wanted] = np.where(is_there, own["group"][iou.argmax(axis=1)], NOT_FOUND)

        added = np.bincount(found["group"] + 1, found["weight"], len(weights)).astype(np.int64)
        weights = np.pad(weights, (0, len(added) - len(weights))) + added
        sample = _first_of_each_group(np.concatenate([sample, found]))
    return ObjectScan(sample, weights, current_groups)


def _read(
    images: Table, objects: Table, groups: Table, label_score: float, ids: range
) -> tuple[Array, Array, Array]:
    """Return a unit's objects, the hash of each image's file, and where its objects start."""
    index = ids.start // objects.span
    unit, files = objects[index], np.stack(images.per_image(HASHES, ids))[:, 1]
    counts = unit.read(OBJECT_COUNT)
    starts = offsets(counts)
    found = np.zeros(starts[-1], _OBJECT)
    found["group"], found["box"] = groups[index].read(stored.GROUP), unit.read(BOX)
    found["weight"] = np.where(unit.read(SCORE) >= label_score, _CONFIDENT, 1)
    found["content"] = np.repeat(files, counts)
    ranks = np.arange(len(found)) - np.repeat(starts[:-1], counts)
    found["priority"] = (found["content"] + ranks.astype(np.uint64)) * _HASH_MULTIPLIER
    return found, files, starts


def _first_of_each_group(found: Array) -> Array:
    found = found[np.lexsort((found["priority"], -found["weight"], found["group"]))]
    ranks = np.arange(len(found)) - np.searchsorted(found["group"], found["group"])
    return np.asarray(found[ranks < PER_GROUP])
