"""A bounded sample of each category's objects, by which a later run recognises the category.

A witness is known by its file's content and its box, so it outlives changes of settings, of the
method and of file names, and an image that has changed bears no witness.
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
GONE = -2
"""The group of a witness that is no longer found."""

_CONFIDENT = 1_000_000
"""The weight of a confident object. Others weigh 1, so they decide only where there are none."""
_UNITS_AT_ONCE = 16
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_OBJECT = np.dtype(
    [("group", "i4"), ("weight", "i8"), ("draw", "u8"), ("content", "u8"), ("box", "f4", 4)]
)


@dataclass(frozen=True)
class Census:
    sample: Array
    """Of `_OBJECT`, by group."""
    weights: NDArray[np.int64]
    """The total weight of the ungrouped, then of each group."""
    followed: NDArray[np.int64]
    """The group that each earlier witness is in now."""

    @property
    def groups(self) -> int:
        return len(self.weights) - 1

    def witnesses(self, ids: Array) -> Arrays:
        """`ids` is each group's category."""
        rows, weights = self.sample["group"] + 1, self.sample["weight"]
        scale = self.weights[rows] / np.bincount(rows, weights)[rows]
        return {
            stored.WITNESS_CONTENT: self.sample["content"],
            stored.WITNESS_BOX: self.sample["box"],
            stored.WITNESS_CATEGORY: np.append(-1, ids)[rows],
            stored.WITNESS_WEIGHT: weights * scale / _CONFIDENT,
        }


def take_census(
    images: Table, objects: Table, groups: Table, label_score: float, earlier: Arrays
) -> Census:
    """Pass over all the objects, a few units at a time: draw witnesses, and find earlier ones."""
    sample, weights = np.zeros(0, _OBJECT), np.zeros(1, np.int64)
    order = np.argsort(earlier[stored.PAST_CONTENT], kind="stable")
    contents, boxes = earlier[stored.PAST_CONTENT][order], earlier[stored.PAST_BOX]
    followed = np.full(len(contents), GONE)
    read = partial(_read, images, objects, groups, label_score)
    units = spans(objects.rows(OBJECT_COUNT), objects.span)
    batches = (units[some.start : some.stop] for some in spans(len(units), _UNITS_AT_ONCE))
    for found, files, starts in chain.from_iterable(concurrently(read, each) for each in batches):
        firsts, lasts = (np.searchsorted(contents, files, side) for side in ("left", "right"))
        for row in np.flatnonzero((lasts > firsts) & (np.diff(starts) > 0)):
            own, asked = found[starts[row] : starts[row + 1]], order[firsts[row] : lasts[row]]
            overlaps = pairwise_iou(boxes[asked], own["box"])
            is_there = overlaps.max(axis=1) >= SAME_OBJECT_IOU
            followed[asked] = np.where(is_there, own["group"][overlaps.argmax(axis=1)], GONE)

        added = np.bincount(found["group"] + 1, found["weight"], len(weights)).astype(np.int64)
        weights = np.pad(weights, (0, len(added) - len(weights))) + added
        sample = _first_of_each_group(np.concatenate([sample, found]))
    return Census(sample, weights, followed)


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
    found["draw"] = (found["content"] + ranks.astype(np.uint64)) * _MIXER
    return found, files, starts


def _first_of_each_group(found: Array) -> Array:
    found = found[np.lexsort((found["draw"], -found["weight"], found["group"]))]
    places = np.arange(len(found)) - np.searchsorted(found["group"], found["group"])
    return np.asarray(found[places < PER_GROUP])
