"""A round in which each image's rows are computed once, and copied from run to run after that."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from findling.stages.protocol import StageContext
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.lod import MADE_FROM
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, pack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

UNFINISHED = 0
"""The `MADE_FROM` of rows that the next run must compute again."""


class PerImageTask(ABC):
    @property
    @abstractmethod
    def specs(self) -> Sequence[ArraySpec]:
        """The arrays that `compute` returns, without the counts of the ragged ones."""

    @abstractmethod
    def fingerprints(self, ids: range) -> Array:
        """Return a uint64 hash of all that each image's rows follow from."""

    @abstractmethod
    def compute(self, ids: range, rows: Sequence[int]) -> Iterable[Arrays]:
        """Return the arrays of the images `ids[row]`. One may set `MADE_FROM` to `UNFINISHED`."""


def map_incrementally(
    ctx: StageContext, name: str, task: PerImageTask, by_image: Table, models: object, span: int
) -> Table:
    """Run `task` over ranges of `span` ids.

    A unit is redone when `models` changes, or the units of `by_image` that hold its images do.
    """

    def inputs(ids: range) -> object:
        units = by_image.record.units[ids.start // by_image.span : -(-ids.stop // by_image.span)]
        return [ids.start, ids.stop, models, [unit.digest for unit in units]]

    compute = partial(_update, task, ctx.previous(name))
    units = spans(ctx.images.rows(HASHES), span)
    return ctx.map(name, compute, units, span=span, depends_on=inputs)


def _update(task: PerImageTask, earlier: Table | None, ids: range) -> TaskOutput:
    """Unchanged rows are copied, and not computed again, since processors round differently."""
    fingerprints, images = task.fingerprints(ids), dict[int, Arrays]()
    if earlier and (known := ids[: max(earlier.rows(MADE_FROM) - ids.start, 0)]):
        with contextlib.suppress(DamagedError):
            stored = enumerate(earlier.each_image([*task.specs, MADE_FROM], known))
            images = {row: image for row, image in stored if image[MADE_FROM] == fingerprints[row]}
    stats = {"copied_images": len(images)}
    missing = [row for row in range(len(ids)) if row not in images]
    for row, image in zip(missing, task.compute(ids, missing) if missing else (), strict=True):
        images[row] = {MADE_FROM: np.array(fingerprints[row]), **image}
    arrays = pack([images[row] for row in range(len(ids))])
    stats |= {f"{spec.dims[0]}s": len(arrays[spec]) for spec in task.specs[:1]}
    if unfinished := int(np.count_nonzero(arrays[MADE_FROM] == UNFINISHED)):
        stats["unfinished_images"] = unfinished
    return TaskOutput(arrays, stats, provisional=bool(unfinished))
