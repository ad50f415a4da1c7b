"""Keeps category ids stable across runs, by matching each run's clusters to earlier categories.

A *group* is a cluster of this run. It inherits the id of the category with which it shares a
majority of exemplars (see exemplars.py), or else gets a new id. The store calls this "ledger".
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from findling.stages.categories.exemplars import NOT_FOUND, ObjectScan
from findling.storage_schemas.fingerprint import content_digest
from findling.storage_schemas.schemas import categories as stored
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec
from findling.storage_schemas.units import TaskOutput, Unit

NOTABLE_SHARE = 0.2
"""A move is recorded only if it is at least this share of one of its two categories."""
PAST_REVISIONS = 16
"""The exemplars of this many earlier revisions are kept, so that their ids can be revived."""
REVIVAL_SHARE = 0.95
"""A group whose overlap with a vanished category is this high takes its id over any other."""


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
        revision_flows = earlier.pop(last, [])
        if same_groups:
            unseen = max(scan.groups - len(self.ids), 0)
            ids = np.pad(self.ids, (0, unseen), constant_values=-1)
        else:
            ids = inherit(revision_flows, scan.groups)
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
