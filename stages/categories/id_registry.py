"""What a store remembers of its categories, and how one run's groups inherit their ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from findling.stages.categories.exemplars import GONE, Census
from findling.storage_schemas.fingerprint import content_digest
from findling.storage_schemas.schemas import categories as stored
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec
from findling.storage_schemas.units import TaskOutput, Unit

NOTABLE_SHARE = 0.2
"""A move of less than this, of both the categories, is not remembered."""
PAST_REVISIONS = 16
"""The witnesses of this many earlier revisions are kept, so that their categories can return."""
UNMISTAKABLE_SHARE = 0.95
"""A group that matches a vanished category this well both ways is that category, come back."""


class Flow(NamedTuple):
    """The objects of an earlier category that are in one group now. Either may be -1."""

    source: int
    target: int
    of_source: float
    of_target: float

    @property
    def overlap(self) -> float:
        return min(self.of_source, self.of_target)


class Move(NamedTuple):
    """A notable flow, whose target is another category."""

    revision: int
    flow: Flow


def flows(categories: Array, groups: Array, weights: Array) -> list[Flow]:
    """Compare where witnesses were with where they are. Those that are gone have no say."""
    pairs, sources, targets = Counter[tuple[int, int]](), Counter[int](), Counter[int]()
    rows = zip(categories.tolist(), groups.tolist(), weights.tolist(), strict=True)
    for source, target, weight in rows:
        if target != GONE:
            pairs[source, target] += weight
            sources[source] += weight
            targets[target] += weight
    return [
        Flow(source, target, weight / sources[source], weight / targets[target])
        for (source, target), weight in sorted(pairs.items())
    ]


def inherit(found: Sequence[Flow], groups: int) -> Array:
    """Return the id that each group inherits, or -1.

    The majority must hold both ways, so that a name never passes to a group that is mostly
    something else, and no id has two heirs.
    """
    ids = np.full(groups, -1)
    for flow in found:
        if flow.target >= 0 and flow.overlap > 0.5 + 1e-9:
            ids[flow.target] = flow.source
    return ids


def revive(ids: Array, latest: Sequence[Flow], earlier: Sequence[Sequence[Flow]]) -> None:
    """Give back, in `ids`, the ids of vanished categories whose objects are a group again.

    `latest` are the flows from the last revision, and `earlier` those from others, newest first.
    """
    settled = {flow.target for flow in latest if flow.overlap >= UNMISTAKABLE_SHARE}
    live = {flow.source for flow in latest}
    for found in earlier:
        heirs = inherit(found, len(ids))
        for flow in found:
            if flow.source < 0 or flow.target < 0 or heirs[flow.target] != flow.source:
                continue
            is_back = flow.overlap >= UNMISTAKABLE_SHARE and flow.source not in live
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
    """Each group's category."""
    next_id: int
    """Every id below this has been given out."""
    witnesses: Arrays
    past: Arrays
    """The witnesses of earlier revisions, and where they are now."""
    revisions: tuple[int, ...]
    moves: tuple[Move, ...]

    @classmethod
    def empty(cls) -> "IdRegistry":
        witnesses, past = _no_rows(stored.WITNESS_ARRAYS), _no_rows(stored.PAST_ARRAYS)
        return cls(np.zeros(0, np.int32), 0, witnesses, past, (), ())

    @classmethod
    def read(cls, unit: Unit) -> "IdRegistry":
        moves = zip(unit.read(stored.MOVE).tolist(), unit.read(stored.MOVE_SHARE), strict=True)
        past = {s: unit.read(s) for s in stored.PAST_ARRAYS if s.name in unit.metadata.shapes}
        return cls(
            unit.read(stored.GROUP_CATEGORY),
            int(unit.metadata.stats["next_id"]),
            {spec: unit.read(spec) for spec in stored.WITNESS_ARRAYS},
            past or _no_rows(stored.PAST_ARRAYS),  # release 0.1.0 stored none
            tuple(unit.read(stored.REVISIONS).tolist()),
            tuple(Move(when, Flow(*ends, *shares.tolist())) for (when, *ends), shares in moves),
        )

    @classmethod
    def of_receipt(cls, unit: Unit) -> "IdRegistry":
        """Return what is still known of a ledger whose arrays are damaged."""
        next_id, revision = (int(unit.metadata.stats[name]) for name in ("next_id", "revision"))
        return replace(cls.empty(), next_id=next_id, revisions=(revision,))

    def piece(self) -> TaskOutput:
        rows = np.array([(move.revision, *move.flow) for move in self.moves]).reshape(-1, 5)
        return TaskOutput(
            {
                stored.GROUP_CATEGORY: self.ids,
                **self.witnesses,
                **self.past,
                stored.REVISIONS: np.array(self.revisions),
                stored.MOVE: rows[:, :3],
                stored.MOVE_SHARE: rows[:, 3:],
            },
            {"categories": len(self.ids), "next_id": self.next_id, "revision": self.revisions[-1]},
        )

    def moves_since(self, revision: int) -> list[Move]:
        """Return how the categories of a revision became those of now, in as few steps as known.

        One step leaves out what happened in between, and has been undone.
        """
        by_revision = _flows_by_revision(self.past, self.past[stored.PAST_NOW])
        start = min((each for each in by_revision if each >= revision), default=len(self.revisions))
        steps = [move for move in self.moves if revision < move.revision <= start]
        last = filter(_is_notable, by_revision.get(start, ()))
        return [*steps, *(Move(len(self.revisions), flow) for flow in last)]

    def all_witnesses(self) -> Arrays:
        """Return the earlier witnesses and then the present ones, as `PAST_ARRAYS`."""
        categories = self.witnesses[stored.WITNESS_CATEGORY]
        present = [self.witnesses[spec] for spec in stored.WITNESS_ARRAYS]
        present += [np.full(len(categories), len(self.revisions) - 1), categories]
        pairs = zip(stored.PAST_ARRAYS, present, strict=True)
        return {spec: np.concatenate([self.past[spec], rows]) for spec, rows in pairs}

    def revised(self, census: Census, *, same_groups: bool) -> "IdRegistry":
        """Return the ledger for this run, given a census that followed `all_witnesses`.

        With `same_groups`, a group's number tells its id.
        """
        past, last = self.all_witnesses(), len(self.revisions) - 1
        earlier = _flows_by_revision(past, census.followed)
        found = earlier.pop(last, [])
        if same_groups:
            unseen = max(census.groups - len(self.ids), 0)
            ids = np.pad(self.ids, (0, unseen), constant_values=-1)
        else:
            ids = inherit(found, census.groups)
            revive(ids, found, list(earlier.values()))
        new = np.flatnonzero(ids < 0)
        ids[new] = self.next_id + np.arange(len(new))
        category_of = np.append(ids, [GONE, -1])  # GONE and -1 index from the end

        witnesses = census.witnesses(ids)
        state = {spec.name: spec.conform(values).tobytes() for spec, values in witnesses.items()}
        revision = int(content_digest(state), 16)
        is_new = self.revisions[-1:] != (revision,)
        # A frozen run moves no object, so the next revision can stand for this one.
        remembered = [last] * (is_new and not same_groups) + list(earlier)
        is_kept = np.isin(past[stored.PAST_REVISION], remembered[:PAST_REVISIONS])
        past = {**past, stored.PAST_NOW: category_of[census.followed]}
        past = {spec: rows[is_kept] for spec, rows in past.items()}
        next_id = self.next_id + len(new)
        revised = replace(self, ids=ids, next_id=next_id, witnesses=witnesses, past=past)
        if not is_new:
            return revised
        renamed = (flow._replace(target=int(category_of[flow.target])) for flow in found)
        moves = (Move(last + 1, flow) for flow in filter(_is_notable, renamed))
        return replace(revised, revisions=(*self.revisions, revision), moves=(*self.moves, *moves))
