"""A round in which each image's rows are computed once, and copied from run to run after that."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from findling.stages.protocol import StageContext, Table, TaskOutput, spans
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.lod import MADE_FROM
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec, pack

UNFINISHED = 0
"""The `MADE_FROM` of rows that the next run must compute again."""


@dataclass(frozen=True)
class PerImageTask:
    compute: Callable[[range, Sequence[int]], Iterable[Arrays]]
    """Returns the arrays of the images `ids[row]`. One may set `MADE_FROM` to `UNFINISHED`."""
    specs: Sequence[ArraySpec]
    """Those arrays, without the counts of the ragged ones."""
    by_image: Table
    hashes: ArraySpec
    """An array of `by_image`, whose last column changes whenever an image's own inputs do."""
    models: str
    """Changes whenever anything else that the rows follow from does."""


def map_incrementally(ctx: StageContext, name: str, task: PerImageTask, span: int) -> Table:
    """Run `task` over ranges of `span` ids."""
    by_image = task.by_image

    def inputs(ids: range) -> object:
        units = by_image.record.units[ids.start // by_image.span : -(-ids.stop // by_image.span)]
        return [ids.start, ids.stop, task.models, [unit.digest for unit in units]]

    compute = partial(_update, task, ctx.previous(name))
    units = spans(ctx.images.rows(HASHES), span)
    return ctx.map(name, compute, units, span=span, depends_on=inputs)


def _update(task: PerImageTask, earlier: Table | None, ids: range) -> TaskOutput:
    """Unchanged rows are copied, and not computed again, since processors round differently."""
    hashes = np.reshape(task.by_image.per_image(task.hashes, ids), (len(ids), -1))[:, -1]
    fingerprints, images = hashes ^ np.uint64(hash64(task.models.encode())), dict[int, Arrays]()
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
