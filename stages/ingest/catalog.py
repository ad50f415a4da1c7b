"""Gives every listed file an id that it keeps for as long as the store lives."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, islice
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.protocol import Stage, StageContext
from findling.stages.sources.columns import Columns
from findling.stages.sources.listing import ListedFile, Listing, UnreadFile
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import Status
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

UNIT_FILES = 64 * arrays.BLOCK_IMAGES
REMOVED = -1
"""The size of a file that has left the source. Its id stays reserved for its key."""

_LOST = ListedFile("", REMOVED, "")

log = logging.getLogger("findling")


@dataclass(frozen=True)
class Catalog(Stage):
    """List the source, and give each file an id."""

    name: ClassVar[str] = "catalog"
    version: ClassVar[int] = 1
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("source",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        arrays.KEY,
        arrays.FILE_BYTES,
        arrays.TAG,
        arrays.UNREAD_KEY,
        arrays.UNREAD_STATUS,
        arrays.UNREAD_REASON,
    )

    max_pixels: Annotated[int, Field(ge=1, description="Larger images are skipped.")] = 120_000_000
    max_megabytes: Annotated[float, Field(gt=0, description="Larger files are skipped.")] = 500.0

    @property
    def backed_up(self) -> tuple[str, ...]:
        return ("unread", "files")

    def identity(self) -> Mapping[str, object]:
        return {}  # ids outlive any change of the limits, which act where images are read

    def run(self, ctx: StageContext) -> Table:
        unread = ctx.listing.unread
        parts = spans(len(unread), 16 * UNIT_FILES)
        ctx.put("unread", (_unread_output(unread[part.start : part.stop]) for part in parts))
        rows = assign_ids(_known_keys(ctx), ctx.listing.files)
        batches = iter(lambda: list(islice(rows, UNIT_FILES)), [])
        return ctx.put("files", map(_files_output, batches), span=UNIT_FILES)


def catalog_rows(unit: Unit) -> list[ListedFile]:
    columns = [unit.read(spec).tolist() for spec in (arrays.KEY, arrays.FILE_BYTES, arrays.TAG)]
    return [ListedFile(*row) for row in zip(*columns, strict=True)]


def _earlier_rows(previous: Table | None) -> Iterator[ListedFile]:
    for unit in previous or ():
        try:
            yield from catalog_rows(unit)
        except DamagedError:  # fill the gap, so that every other id stays
            yield from [_LOST] * unit.metadata.shapes[arrays.KEY.name][0]


def _known_keys(ctx: StageContext) -> list[str]:
    """Return the key of each id so far, or "" where it is unknown.

    If the catalog and its backup are lost, keys are recovered from the images' stored hashes.
    """
    previous = ctx.previous("files")
    keys = [row.key for row in _earlier_rows(previous)]
    if (previous is None or "" in keys) and (images := ctx.last_images):
        by_hash = {hash64(file.key.encode()): file.key for file in ctx.listing.files}
        keys += [""] * (images.rows(arrays.HASHES) - len(keys))
        for first, unit in zip(count(0, images.span), images):
            with contextlib.suppress(DamagedError):
                for row, hashed in enumerate(unit.read(arrays.HASHES)[:, 0].tolist(), first):
                    keys[row] = keys[row] or by_hash.get(hashed, "")
    return keys


def assign_ids(keys: Sequence[str], files: Columns[ListedFile]) -> Iterator[ListedFile]:
    """Yield the catalog's rows: known keys where they were, and new ones after, in key order."""
    positions = files.positions(keys)
    is_new = np.ones(len(files), bool)
    is_new[positions[positions >= 0]] = False
    known = files.take(positions[positions >= 0])
    for key, position in zip(keys, positions, strict=True):
        yield next(known) if position >= 0 else ListedFile(key, REMOVED, "")
    yield from files.take(np.flatnonzero(is_new))


def with_unreachable_files(listing: Listing, previous: Table | None) -> Listing:
    """Return the listing with the last catalog's rows for known files that could not be listed.

    Such a file counts as removed only if the source says that it does not exist.
    """
    failed = {
        file.key
        for file in listing.unread
        if file.status == Status.FAILED and not file.reason.startswith("no such file")
    }
    rows = _earlier_rows(previous if failed else None)
    known = {row.key: row for row in rows if row.key in failed and row.size != REMOVED}
    if not known:
        return listing
    warn_of_kept(len(known))
    unread = [file for file in listing.unread if file.key not in known]
    return Listing(listing.base, [*listing.files, *known.values()], unread)


def warn_of_kept(files: int) -> None:
    log.warning("%d known images cannot be read just now. They keep their results.", files)


def is_same_file(before: ListedFile, now: ListedFile) -> bool:
    """Compare two listings of a file, ignoring its ctime, which `chmod` also changes."""

    def without_status_time(file: ListedFile) -> ListedFile:
        return file._replace(tag=re.sub(r"^(-?\d+)-\d+$", r"\1", file.tag))

    return without_status_time(before) == without_status_time(now)


def refuse_suspect_removals(previous: Table | None, last_count: int, listing: Listing) -> None:
    """Refuse a listing that lacks over half of the known images, or some in an unreadable folder.

    A lost mount or a wrong path looks like deletion. `last_count` is the last run's number of
    images, which is used if the catalog is damaged.
    """

    def known() -> Iterator[str]:
        return (row.key for row in _earlier_rows(previous) if row.size != REMOVED)

    is_gone = listing.files.positions(known()) < 0
    before = max(len(is_gone), last_count)
    left = np.count_nonzero(~is_gone) if len(is_gone) == before else len(listing.files)
    remedy = "If they were removed on purpose, add --allow-removals."
    if left < before / 2:
        raise UsageError(
            f"{listing.base} now lists only {left} of the {before} images that this store knows.",
            f"Check the path and the mount. {remedy}",
        )
    if not is_gone.any():
        return
    gone = list(compress(known(), is_gone))
    locked = tuple(file.key for file in listing.unread if file.key.endswith("/"))
    if hidden := [key for key in gone if key.startswith(locked)]:
        raise UsageError(
            f"{len(hidden)} known images, such as {hidden[0]}, are in an unreadable folder.",
            f"Check its permissions. {remedy}",
        )
    log.warning("%d images have left the source, such as %s.", len(gone), gone[0])


def _text(values: tuple[str, ...]) -> Array:
    return np.array(values, dtype=np.dtypes.StringDType())


def _files_output(rows: list[ListedFile]) -> TaskOutput:
    keys, sizes, tags = zip(*rows, strict=True)
    return TaskOutput(
        {arrays.KEY: _text(keys), arrays.FILE_BYTES: np.array(sizes), arrays.TAG: _text(tags)},
        {"listed": len(rows) - sizes.count(REMOVED)},
    )


def _unread_output(files: list[UnreadFile]) -> TaskOutput:
    keys, statuses, reasons = zip(*files, strict=True)
    return TaskOutput(
        {
            arrays.UNREAD_KEY: _text(keys),
            arrays.UNREAD_STATUS: np.array(statuses),
            arrays.UNREAD_REASON: _text(reasons),
        },
        {
            "listed": len(files),
            "skipped": statuses.count(Status.SKIPPED),
            "failed": statuses.count(Status.FAILED),
        },
    )
