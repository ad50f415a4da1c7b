"""What a store remembers of its categories, and how one run's groups inherit their ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from findling.stages.numbering.witnesses import GONE, Census
from findling.storage_schemas import numbering_arrays as stored
from findling.storage_schemas.fingerprint import content_digest
from findling.storage_schemas.spec import Array, Arrays
from findling.storage_schemas.units import Piece, Unit

NOTABLE_SHARE = 0.2
"""A move of less than this, of both the categories, is not remembered."""


class Flow(NamedTuple):
    """The objects of an earlier category that are in one group now. Either may be -1."""

    source: int
    target: int
    of_source: float
    of_target: float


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
        if flow.target >= 0 and min(flow.of_source, flow.of_target) > 0.5 + 1e-9:
            ids[flow.target] = flow.source
    return ids


@dataclass(frozen=True)
class Ledger:
    ids: Array
    """Each group's category."""
    next_id: int
    """Every id below this has been given out."""
    witnesses: Arrays
    revisions: tuple[int, ...]
    moves: tuple[Move, ...]

    @classmethod
    def empty(cls) -> "Ledger":
        shapes = {spec: (0, 4)[: len(spec.dims)] for spec in stored.WITNESS_ARRAYS}
        witnesses = {spec: np.zeros(shape, spec.dtype) for spec, shape in shapes.items()}
        return cls(np.zeros(0, np.int32), 0, witnesses, (), ())

    @classmethod
    def read(cls, unit: Unit) -> "Ledger":
        moves = zip(unit.read(stored.MOVE).tolist(), unit.read(stored.MOVE_SHARE), strict=True)
        return cls(
            unit.read(stored.GROUP_CATEGORY),
            int(unit.receipt.stats["next_id"]),
            {spec: unit.read(spec) for spec in stored.WITNESS_ARRAYS},
            tuple(unit.read(stored.REVISIONS).tolist()),
            tuple(Move(when, Flow(*ends, *shares.tolist())) for (when, *ends), shares in moves),
        )

    @classmethod
    def of_receipt(cls, unit: Unit) -> "Ledger":
        """Return what is still known of a ledger whose arrays are damaged."""
        next_id, revision = (int(unit.receipt.stats[name]) for name in ("next_id", "revision"))
        return replace(cls.empty(), next_id=next_id, revisions=(revision,))

    def piece(self) -> Piece:
        rows = np.array([(move.revision, *move.flow) for move in self.moves]).reshape(-1, 5)
        return Piece(
            {
                stored.GROUP_CATEGORY: self.ids,
                **self.witnesses,
                stored.REVISIONS: np.array(self.revisions),
                stored.MOVE: rows[:, :3],
                stored.MOVE_SHARE: rows[:, 3:],
            },
            {"categories": len(self.ids), "next_id": self.next_id, "revision": self.revisions[-1]},
        )

    def revised(self, census: Census, *, same_groups: bool) -> "Ledger":
        """Return the ledger for this run. With `same_groups`, a group's number tells its id."""
        found = flows(
            self.witnesses[stored.WITNESS_CATEGORY],
            census.followed,
            self.witnesses[stored.WITNESS_WEIGHT],
        )
        if same_groups:
            unseen = max(census.groups - len(self.ids), 0)
            ids = np.pad(self.ids, (0, unseen), constant_values=-1)
        else:
            ids = inherit(found, census.groups)
        new = np.flatnonzero(ids < 0)
        ids[new] = self.next_id + np.arange(len(new))

        witnesses = census.witnesses(ids)
        state = {spec.name: spec.conform(values).tobytes() for spec, values in witnesses.items()}
        revision = int(content_digest(state), 16)
        moves = (
            Move(len(self.revisions), flow._replace(target=target))
            for flow in found
            if (target := int(ids[flow.target]) if flow.target >= 0 else -1) != flow.source
            and max(flow.of_source, flow.of_target) >= NOTABLE_SHARE
        )
        revised = replace(self, ids=ids, next_id=self.next_id + len(new), witnesses=witnesses)
        if self.revisions[-1:] == (revision,):
            return revised
        return replace(revised, revisions=(*self.revisions, revision), moves=(*self.moves, *moves))
