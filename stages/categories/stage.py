"""The base class of every method's last stage, which gives its clusters lasting category ids."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from findling.stages.categories.id_registry import IdRegistry, ObjectScan, scan_objects
from findling.stages.protocol import Array, Arrays, Stage, StageContext, Table, TaskOutput, Unit
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.schemas.categories import GROUP, GROUP_CATEGORY
from findling.storage_schemas.schemas.common import CATEGORY


class CategoryStage(Stage):
    """A subclass takes "objects" and the images as inputs, and outputs `CATEGORY_ID_ARRAYS`."""

    name = "categories"
    stateful = True
    backed_up = ("centres", "ledger")

    @abstractmethod
    def group(self, ctx: StageContext) -> Table:
        """Cluster the objects. Return the round "groups", with `GROUP` for each objects unit."""

    def run(self, ctx: StageContext) -> Table:
        groups, registry = self.group_with_ids(ctx)
        return ctx.map("categories", partial(_label, registry), list(groups), span=groups.span)

    def group_with_ids(self, ctx: StageContext) -> tuple[Table, Unit]:
        """Return the groups, and the registry that has their ids."""
        groups, fallback = self.group(ctx), None
        before, labels = ctx.previous("groups"), ctx.previous("categories")
        if before and labels and (ctx.frozen or before.record.digest == groups.record.digest):
            fallback = (before, labels)
        scan = partial(scan_objects, ctx.images, ctx.table("objects"), groups, ctx.label_score)
        revise = partial(_revise, scan, ctx.frozen, ctx.next_category_id, fallback)
        return groups, ctx.revise("ledger", revise)[0]


def _revise(
    scan: Callable[[Arrays], ObjectScan],
    frozen: bool,
    next_id: int,
    fallback: tuple[Table, Table] | None,
    earlier: Unit | None,
) -> TaskOutput:
    """Give this run's groups their ids.

    `fallback` is the last run's groups and categories, if the groups are unchanged, to recover ids
    from.
    """
    registry, same_groups = IdRegistry.empty(), frozen
    if earlier is not None:
        try:
            registry = IdRegistry.read(earlier)
        except DamagedError:  # the ids are then read off the last results, or are all new
            ids = _ids_in(*fallback) if fallback else registry.ids
            registry, same_groups = replace(IdRegistry.from_metadata(earlier), ids=ids), True
    registry = replace(registry, next_id=max(registry.next_id, next_id))
    return registry.revised(scan(registry.all_exemplars()), same_groups=same_groups).to_output()


def _ids_in(groups: Table, categories: Table) -> Array:
    ids: dict[int, int] = {}
    for unit, labels in zip(groups, categories, strict=True):
        try:
            ids.update(zip(unit.read(GROUP).tolist(), labels.read(CATEGORY).tolist(), strict=True))
        except DamagedError:
            continue
    return np.array([ids.get(group, -1) for group in range(max(ids, default=-1) + 1)], np.int32)


def _label(registry: Unit, groups: Unit) -> TaskOutput:
    category_of = np.append(-1, registry.read(GROUP_CATEGORY))
    return TaskOutput({CATEGORY: category_of[groups.read(GROUP) + 1]})
