"""The last stage of every method: its own groups, under ids that last."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from findling.stages.categories.exemplars import take_census
from findling.stages.categories.id_registry import IdRegistry
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.schemas.categories import GROUP, GROUP_CATEGORY
from findling.storage_schemas.schemas.common import CATEGORY
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit


@dataclass(frozen=True)
class CategoryStage(Stage):
    """Its inputs include "objects" and the stage that reads images, and its outputs include
    `NUMBERING_ARRAYS`.
    """

    name: ClassVar[str] = "categories"
    stateful: ClassVar[bool] = True

    @property
    def backed_up(self) -> tuple[str, ...]:
        return ("centres", "ledger")

    @abstractmethod
    def group(self, ctx: StageContext) -> Table:
        """Play rounds, of which the last is "groups": `GROUP`, in the units of the objects."""

    def run(self, ctx: StageContext) -> Table:
        groups, spare = self.group(ctx), None
        before, labels = ctx.previous("groups"), ctx.previous("categories")
        if before and labels and (ctx.frozen or before.record.digest == groups.record.digest):
            spare = (before, labels)
        tables = (ctx.images, ctx.table("objects"), groups)
        numbering = _Numbering(*tables, ctx.label_score, ctx.frozen, ctx.next_category_id, spare)
        ledger = ctx.revise("ledger", numbering.revise)[0]
        return ctx.map("categories", partial(_label, ledger), list(groups), span=groups.span)


@dataclass(frozen=True)
class _Numbering:
    images: Table
    objects: Table
    groups: Table
    label_score: float
    frozen: bool
    next_id: int
    spare: tuple[Table, Table] | None
    """The last run's groups and categories, if its groups were the same as these."""

    def revise(self, earlier: Unit | None) -> TaskOutput:
        ledger, same_groups = IdRegistry.empty(), self.frozen
        if earlier is not None:
            try:
                ledger = IdRegistry.read(earlier)
            except DamagedError:  # the ids are then read off the last results, or are all new
                ids = _ids_in(*self.spare) if self.spare else ledger.ids
                ledger, same_groups = replace(IdRegistry.of_receipt(earlier), ids=ids), True
        tables = (self.images, self.objects, self.groups)
        census = take_census(*tables, self.label_score, ledger.all_witnesses())
        ledger = replace(ledger, next_id=max(ledger.next_id, self.next_id))
        return ledger.revised(census, same_groups=same_groups).piece()


def _ids_in(groups: Table, categories: Table) -> Array:
    ids: dict[int, int] = {}
    for ours, theirs in zip(groups, categories, strict=True):
        try:
            ids.update(zip(ours.read(GROUP).tolist(), theirs.read(CATEGORY).tolist(), strict=True))
        except DamagedError:
            continue
    return np.array([ids.get(group, -1) for group in range(max(ids, default=-1) + 1)], np.int32)


def _label(registry: Unit, groups: Unit) -> TaskOutput:
    category_of = np.append(-1, registry.read(GROUP_CATEGORY))
    return TaskOutput({CATEGORY: category_of[groups.read(GROUP) + 1]})
