"""Implements `ctx.map_each_image`, which can copy an unchanged image's rows from the last run."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, HASHES, MADE_FROM
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, pack, unpack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput


def digests_for(done: RoundRecord, ids: range) -> list[str]:
    """Return the digests of the units that hold these images, if the round is split by image."""
    if not done.span:
        return []
    return [unit.digest for unit in done.units[ids.start // done.span : -(-ids.stop // done.span)]]


def compute_each(
    compute: Callable[[range], TaskOutput], images: Table, earlier: Table | None, ids: range
) -> TaskOutput:
    """Compute a range of images, keeping the rows that `earlier` made from the same bytes.

    They are copied, not computed again, since another processor may round differently.
    """
    contents = np.stack(images.per_image(HASHES, ids))[:, 1]
    known = ids[: max(earlier.rows(MADE_FROM) - ids.start, 0)] if earlier else ids[:0]
    if earlier and known:
        with contextlib.suppress(_EarlierRowsLostError):
            return _splice(compute, earlier, ids, known, contents)
    output = compute(ids)
    return TaskOutput({**output.arrays, MADE_FROM: contents}, output.stats)


class _EarlierRowsLostError(Exception):
    pass


def _read(earlier: Table, specs: Iterable[ArraySpec], ids: range) -> list[Arrays]:
    try:
        return earlier.each_image(specs, ids)
    except DamagedError:
        raise _EarlierRowsLostError from None


def _splice(
    compute: Callable[[range], TaskOutput],
    earlier: Table,
    ids: range,
    known: range,
    contents: Array,
) -> TaskOutput:
    """Compute the blocks with new content, and copy the other images' rows from `earlier`."""
    made_from = [image[MADE_FROM] for image in _read(earlier, [MADE_FROM], known)]
    same = {row for row, content in enumerate(made_from) if content == contents[row]}
    blocks = spans(len(ids), BLOCK_IMAGES)
    rows: dict[int, Arrays] = {}
    # If nothing is new, one block is computed all the same, to learn which arrays there are.
    for block in [block for block in blocks if not same.issuperset(block)] or blocks[-1:]:
        rows |= zip(block, unpack(compute(ids[block.start : block.stop]).arrays), strict=True)
    specs = list(next(iter(rows.values())))
    rows |= {row: image for row, image in enumerate(_read(earlier, specs, known)) if row in same}
    arrays = pack([rows[row] for row in range(len(ids))])
    totals = {f"{spec.dims[0]}s": len(arrays[spec]) for spec in specs if spec.counts}
    return TaskOutput({**arrays, MADE_FROM: contents}, {**totals, "copied_images": len(same)})
