"""Gives every listed file an id that it keeps for as long as the store lives."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress, count, islice
from typing import Annotated, ClassVar, TypeVar

import numpy as np
from pydantic import Field

from findling.stages.protocol import Stage, StageContext
from findling.stages.sources.rows import ListedFile, Listing, SortedRows, UnreadFile
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import Status
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

T = TypeVar("T")

UNIT_FILES = 64 * arrays.BLOCK_IMAGES
REMOVED = -1
"""The size of a file that has left the source. Its id stays reserved for its key."""

_FILE_ARRAYS = (arrays.KEY, arrays.FILE_BYTES, arrays.TAG)
_UNREAD_ARRAYS = (arrays.UNREAD_KEY, arrays.UNREAD_STATUS, arrays.UNREAD_REASON)

log = logging.getLogger("findling")


@dataclass(frozen=True)
class Catalog(Stage):
    """List the source, and give each file an id."""

    name: ClassVar[str] = "catalog"
    version: ClassVar[int] = 1
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("source",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*_FILE_ARRAYS, *_UNREAD_ARRAYS)

    max_pixels: Annotated[int, Field(ge=1, description="Larger images are skipped.")] = 120_000_000
    max_megabytes: Annotated[float, Field(gt=0, description="Larger files are skipped.")] = 500.0

    @property
    def backed_up(self) -> tuple[str, ...]:
        return ("unread", "files")

    def identity(self) -> Mapping[str, object]:
        return {}  # ids outlive any change of the limits, which act where images are read

    def run(self, ctx: StageContext) -> Table:
        ctx.put("unread", map(_unread_output, _batches(ctx.listing.unread, 16 * UNIT_FILES)))
        rows = assign_ids(_known_keys(ctx), ctx.listing.files)
        return ctx.put("files", map(_files_output, _batches(rows, UNIT_FILES)), span=UNIT_FILES)


def catalog_rows(unit: Unit) -> list[ListedFile]:
    return list(map(ListedFile, *(unit.read(spec).tolist() for spec in _FILE_ARRAYS)))


def _earlier_rows(previous: Table | None) -> Iterator[ListedFile]:
    for unit in previous or ():
        try:
            yield from catalog_rows(unit)
        except DamagedError:  # fill the gap, so that every other id stays
            yield from [ListedFile("", REMOVED, "")] * unit.metadata.shapes[arrays.KEY.name][0]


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


def assign_ids(keys: Iterable[str], files: SortedRows[ListedFile]) -> Iterator[ListedFile]:
    """Yield the catalog's rows: known keys where they were, and new ones after, in key order."""
    is_new = np.ones(len(files), bool)
    for key in keys:
        if (position := files.find(key)) is None:
            yield ListedFile(key, REMOVED, "")
        else:
            is_new[position] = False
            yield files[position]
    yield from compress(files, is_new)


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
    others = (row for row in listing if row.key not in known)
    return Listing(listing.base, chain(others, known.values()))


def warn_of_kept(files: int) -> None:
    log.warning("%d known images cannot be read just now. They keep their results.", files)


def is_same_file(before: ListedFile, now: ListedFile) -> bool:
    """Compare two listings of a file, ignoring its ctime, which `chmod` also changes."""
    tags = {re.sub(r"^(-?\d+)-\d+$", r"\1", file.tag) for file in (before, now)}
    return (before.key, before.size) == (now.key, now.size) and len(tags) == 1


def refuse_suspect_removals(previous: Table | None, last_count: int, listing: Listing) -> None:
    """Refuse a listing that lacks over half of the known images, or some in an unreadable folder.

    A lost mount or a wrong path looks like deletion. `last_count` is the last run's number of
    images, which is used if the catalog is damaged.
    """
    known = [row.key for row in _earlier_rows(previous) if row.size != REMOVED]
    gone = [key for key in known if listing.files.find(key) is None]
    before = max(len(known), last_count)
    left = before - len(gone) if len(known) == before else len(listing.files)
    remedy = "If they were removed on purpose, add --allow-removals."
    if left < before / 2:
        raise UsageError(
            f"{listing.base} now lists only {left} of the {before} images that this store knows.",
            f"Check the path and the mount. {remedy}",
        )
    locked = tuple(file.key for file in listing.unread if file.key.endswith("/"))
    if hidden := [key for key in gone if key.startswith(locked)]:
        raise UsageError(
            f"{len(hidden)} known images, such as {hidden[0]}, are in an unreadable folder.",
            f"Check its permissions. {remedy}",
        )
    if gone:
        log.warning("%d images have left the source, such as %s.", len(gone), gone[0])


def _batches(rows: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, size)), [])


def _columns(specs: tuple[ArraySpec, ...], rows: Iterable[tuple[str, int, str]]) -> Arrays:
    keys, numbers, texts = zip(*rows, strict=True)
    text = np.dtypes.StringDType()
    columns = np.array(keys, text), np.array(numbers), np.array(texts, text)
    return dict(zip(specs, columns, strict=True))


def _files_output(rows: list[ListedFile]) -> TaskOutput:
    stats = {"listed": sum(row.size != REMOVED for row in rows)}
    return TaskOutput(_columns(_FILE_ARRAYS, rows), stats)


def _unread_output(rows: list[UnreadFile]) -> TaskOutput:
    failed = sum(row.status == Status.FAILED for row in rows)
    stats = {"listed": len(rows), "skipped": len(rows) - failed, "failed": failed}
    return TaskOutput(_columns(_UNREAD_ARRAYS, rows), stats)
