"""Keeps category ids stable across runs, by matching each run's clusters to earlier categories.

A *group* is a cluster of this run. It inherits the id of the category with which it shares a
majority of exemplars, or else gets a new id. The store calls this "ledger".

*Exemplars* are a few objects of each category. One is identified by its file's content hash and its
box, so it survives changes of settings, method and file name. It is lost if the image changes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from findling.stages.boxes import pairwise_iou
from findling.storage_schemas.fingerprint import content_digest
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas import categories as stored
from findling.storage_schemas.schemas.common import BOX, HASHES, OBJECT_COUNT, SCORE
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, Integers, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

PER_GROUP = 200
SAME_OBJECT_IOU = 0.5
NOT_FOUND = -2
"""The group of an exemplar that is no longer found."""

_CONFIDENT = 1_000_000
"""The weight of an object at or above the label score. Others weigh 1, so they barely count."""
_UNITS_AT_ONCE = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_OBJECT = np.dtype(
    [("group", "i4"), ("weight", "i8"), ("priority", "u8"), ("content", "u8"), ("box", "f4", 4)]
)

NOTABLE_SHARE = 0.2
"""A move is recorded only if it is at least this share of one of its two categories."""
PAST_REVISIONS = 16
"""The exemplars of this many earlier revisions are kept, so that their ids can be revived."""
REVIVAL_SHARE = 0.95
"""A group whose overlap with a vanished category is this high takes its id over any other."""


@dataclass(frozen=True)
class ObjectScan:
    sample: Array
    """Up to `PER_GROUP` objects of each group, as `_OBJECT` records sorted by group."""
    weights: Integers
    """(1 + groups,): the total weight of the ungrouped objects, then that of each group."""
    current_groups: Integers
    """The group that each earlier exemplar is in now, or `NOT_FOUND`."""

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


class Flow(NamedTuple):
    """The objects of the category `source` that are now in the group `target`. Either may be -1.

    `of_source` and `of_target` are their weighted shares of each, from 0 to 1.
    """

    source: int
    target: int
    of_source: float
    of_target: float

    @property
    def overlap(self) -> float:
        return min(self.of_source, self.of_target)


class Move(NamedTuple):
    """A flow between two different categories, large enough to be recorded."""

    revision: int
    flow: Flow


def flows(categories: Array, groups: Array, weights: Array) -> list[Flow]:
    """Cross-tabulate exemplars by earlier category and current group, ignoring lost ones."""
    pairs, sources, targets = Counter[tuple[int, int]](), Counter[int](), Counter[int]()
    rows = zip(categories.tolist(), groups.tolist(), weights.tolist(), strict=True)
    for source, target, weight in rows:
        if target != NOT_FOUND:
            pairs[source, target] += weight
            sources[source] += weight
            targets[target] += weight
    return [
        Flow(source, target, weight / sources[source], weight / targets[target])
        for (source, target), weight in sorted(pairs.items())
    ]


def inherit(revision_flows: Sequence[Flow], groups: int) -> Array:
    """Return the id that each group inherits, or -1.

    The shared objects must be a majority of both the category and the group, so that an id never
    passes to a group that is mostly something else, nor to two groups.
    """
    ids = np.full(groups, -1)
    for flow in revision_flows:
        if flow.target >= 0 and flow.overlap > 0.5 + 1e-9:
            ids[flow.target] = flow.source
    return ids


def revive(ids: Array, latest: Sequence[Flow], earlier: Sequence[Sequence[Flow]]) -> None:
    """Update `ids` in place with the ids of vanished categories that form a group again.

    `latest` has the flows from the last revision, and `earlier` those from others, newest first.
    """
    settled = {flow.target for flow in latest if flow.overlap >= REVIVAL_SHARE}
    live = {flow.source for flow in latest}
    for revision_flows in earlier:
        inherited = inherit(revision_flows, len(ids))
        for flow in revision_flows:
            if flow.source < 0 or flow.target < 0 or inherited[flow.target] != flow.source:
                continue
            is_back = flow.overlap >= REVIVAL_SHARE and flow.source not in live
            is_free = ids[flow.target] < 0 or (is_back and flow.target not in settled)
            if is_free and flow.source not in ids:
                ids[flow.target] = flow.source
                settled.add(flow.target)


def _no_rows(specs: Sequence[ArraySpec]) -> Arrays:
    return {spec: np.zeros((0, 4)[: len(spec.dims)], spec.dtype) for spec in specs}


def _flows_by_revision(past: Arrays, now: Array) -> dict[int, list[Flow]]:
    """Return the flows from each revision to `now`, the newest revision first."""
    revisions = past[stored.PAST_REVISION]
    columns = (past[stored.PAST_CATEGORY], now, past[stored.PAST_WEIGHT])
    return {
        revision: flows(*(column[revisions == revision] for column in columns))
        for revision in np.unique(revisions)[::-1].tolist()
    }


def _is_notable(flow: Flow) -> bool:
    return flow.source != flow.target and max(flow.of_source, flow.of_target) >= NOTABLE_SHARE


@dataclass(frozen=True)
class IdRegistry:
    ids: Array
    """The category id of each group."""
    next_id: int
    """Every id below this has been given out."""
    exemplars: Arrays
    past: Arrays
    """The exemplars of earlier revisions, with the categories that they are in now."""
    revisions: tuple[int, ...]
    moves: tuple[Move, ...]

    @classmethod
    def empty(cls) -> "IdRegistry":
        exemplars, past = _no_rows(stored.EXEMPLAR_ARRAYS), _no_rows(stored.PAST_ARRAYS)
        return cls(np.zeros(0, np.int32), 0, exemplars, past, (), ())

    @classmethod
    def read(cls, unit: Unit) -> "IdRegistry":
        moves = zip(unit.read(stored.MOVE).tolist(), unit.read(stored.MOVE_SHARE), strict=True)
        past = {s: unit.read(s) for s in stored.PAST_ARRAYS if s.name in unit.metadata.shapes}
        return cls(
            unit.read(stored.GROUP_CATEGORY),
            int(unit.metadata.stats["next_id"]),
            {spec: unit.read(spec) for spec in stored.EXEMPLAR_ARRAYS},
            past or _no_rows(stored.PAST_ARRAYS),  # release 0.1.0 stored none
            tuple(unit.read(stored.REVISIONS).tolist()),
            tuple(Move(when, Flow(*ends, *shares.tolist())) for (when, *ends), shares in moves),
        )

    @classmethod
    def from_metadata(cls, unit: Unit) -> "IdRegistry":
        """Recover the next id and the last revision from a unit whose arrays are damaged."""
        next_id, revision = (int(unit.metadata.stats[name]) for name in ("next_id", "revision"))
        return replace(cls.empty(), next_id=next_id, revisions=(revision,))

    def to_output(self) -> TaskOutput:
        rows = np.array([(move.revision, *move.flow) for move in self.moves]).reshape(-1, 5)
        return TaskOutput(
            {
                stored.GROUP_CATEGORY: self.ids,
                **self.exemplars,
                **self.past,
                stored.REVISIONS: np.array(self.revisions),
                stored.MOVE: rows[:, :3],
                stored.MOVE_SHARE: rows[:, 3:],
            },
            {"categories": len(self.ids), "next_id": self.next_id, "revision": self.revisions[-1]},
        )

    def moves_since(self, revision: int) -> list[Move]:
        """Return the moves that lead from the categories of `revision` to the current ones.

        Where old exemplars remain they are compared directly, which omits changes since undone.
        """
        by_revision = _flows_by_revision(self.past, self.past[stored.PAST_NOW])
        start = min((each for each in by_revision if each >= revision), default=len(self.revisions))
        steps = [move for move in self.moves if revision < move.revision <= start]
        last = filter(_is_notable, by_revision.get(start, ()))
        return [*steps, *(Move(len(self.revisions), flow) for flow in last)]

    def all_exemplars(self) -> Arrays:
        """Return the earlier exemplars and then the present ones, as `PAST_ARRAYS`."""
        categories = self.exemplars[stored.EXEMPLAR_CATEGORY]
        present = [self.exemplars[spec] for spec in stored.EXEMPLAR_ARRAYS]
        present += [np.full(len(categories), len(self.revisions) - 1), categories]
        pairs = zip(stored.PAST_ARRAYS, present, strict=True)
        return {spec: np.concatenate([self.past[spec], rows]) for spec, rows in pairs}

    def revised(self, scan: ObjectScan, *, same_groups: bool) -> "IdRegistry":
        """Return the registry for this run, given a scan that looked for `all_exemplars`.

        With `same_groups` the clustering is unchanged, so each group keeps the id that it had.
        """
        past, last = self.all_exemplars(), len(self.revisions) - 1
        earlier = _flows_by_revision(past, scan.current_groups)
        revision_flows, groups = earlier.pop(last, []), len(scan.weights) - 1
        if same_groups:
            ids = np.pad(self.ids, (0, max(groups - len(self.ids), 0)), constant_values=-1)
        else:
            ids = inherit(revision_flows, groups)
            revive(ids, revision_flows, list(earlier.values()))
        new = np.flatnonzero(ids < 0)
        ids[new] = self.next_id + np.arange(len(new))
        category_of = np.append(ids, [NOT_FOUND, -1])  # -2 and -1 index from the end

        exemplars = scan.exemplars(ids)
        state = {spec.name: spec.conform(values).tobytes() for spec, values in exemplars.items()}
        revision = int(content_digest(state), 16)
        is_new = self.revisions[-1:] != (revision,)
        # A frozen run moves no object, so the next revision can stand for this one.
        remembered = [last] * (is_new and not same_groups) + list(earlier)
        is_kept = np.isin(past[stored.PAST_REVISION], remembered[:PAST_REVISIONS])
        past = {**past, stored.PAST_NOW: category_of[scan.current_groups]}
        past = {spec: rows[is_kept] for spec, rows in past.items()}
        next_id = self.next_id + len(new)
        revised = replace(self, ids=ids, next_id=next_id, exemplars=exemplars, past=past)
        if not is_new:
            return revised
        renamed = (flow._replace(target=int(category_of[flow.target])) for flow in revision_flows)
        moves = (Move(last + 1, flow) for flow in filter(_is_notable, renamed))
        return replace(revised, revisions=(*self.revisions, revision), moves=(*self.moves, *moves))
