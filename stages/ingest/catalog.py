"""Gives every listed file an id that it keeps for as long as the store lives."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, count, groupby, islice

import numpy as np

from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, Unit
from findling.stages.sources.containers import SourceSettings
from findling.stages.sources.fetching import CONTAINERS
from findling.stages.sources.rows import ListedFile, Listing, Row, SortedRows, UnreadFile, suffix
from findling.stages.sources.video import Video
from findling.storage_schemas.errors import DamagedError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import Status
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec

UNIT_FILES = 64 * arrays.BLOCK_IMAGES
REMOVED = -1
"""The size of a file that has left the source. Its id stays reserved for its key."""

_FILE_ARRAYS = (arrays.KEY, arrays.FILE_BYTES, arrays.TAG)
_UNREAD_ARRAYS = (arrays.UNREAD_KEY, arrays.UNREAD_STATUS, arrays.UNREAD_REASON)
_LASTING_FAILURES = ("no such file", "damaged", "has only", "holds no")
"""How the reasons begin that tell of the file itself, and not of the way to it."""

log = logging.getLogger("findling")


class Catalog(SourceSettings, Stage):
    """List the source, and give each file an id."""

    name = "catalog"
    version = 1
    supports_inference = True
    inputs = ("source",)
    outputs = (*_FILE_ARRAYS, *_UNREAD_ARRAYS)
    backed_up = ("unread", "files")

    @property
    def size_limits(self) -> dict[str, float]:
        """The settings that act where images are read. The others act through the listing."""
        return {"max_pixels": self.max_pixels, "max_megabytes": self.max_megabytes}

    def identity(self) -> Mapping[str, object]:
        return {}  # ids outlive any change of settings

    def run(self, ctx: StageContext) -> Table:
        ctx.put("unread", _unread_units(iter(ctx.listing.unread)))
        rows = assign_ids(_known_keys(ctx), ctx.listing.files)
        return ctx.put("files", _file_units(rows), span=UNIT_FILES)


def catalog_rows(unit: Unit) -> list[ListedFile]:
    return list(map(ListedFile, *(unit.read(spec).tolist() for spec in _FILE_ARRAYS)))


def stored_listing(files: Table, unread: Table) -> Iterator[Row]:
    for unit in files:
        yield from catalog_rows(unit)
    for unit in unread:
        yield from map(UnreadFile, *(unit.read(spec).tolist() for spec in _UNREAD_ARRAYS))


def frame_seconds(row: ListedFile) -> float | None:
    """Return the time of a video's frame, or None for any other image."""
    is_frame = CONTAINERS.get(suffix(row.file.key)) is Video
    return part.address[0] if is_frame and (part := row.part) else None


def clips(catalog: Table) -> Iterator[tuple[int, int]]:
    """Yield the id of each frame of a video, with that of its first."""
    first: dict[str, int] = {}
    for image_id, row in enumerate(_earlier_rows(catalog if catalog.total("frames") else None)):
        if frame_seconds(row) is not None:
            yield image_id, first.setdefault(row.file.key, image_id)


def rows_at(catalog: Table, ids: Array) -> list[ListedFile]:
    return list(map(ListedFile, *(catalog.at(spec, ids).tolist() for spec in _FILE_ARRAYS)))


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
    """Yield the catalog's rows: known keys where they were, and new ones after, in key order.

    A container's new parts come in the order in which it holds them, so a block's lie together.
    """
    is_new = np.ones(len(files), bool)
    for key in keys:
        if (position := files.find(key)) is None:
            yield ListedFile(key, REMOVED, "")
        else:
            is_new[position] = False
            yield files[position]
    for _, rows in groupby(compress(files, is_new), lambda row: row.file):
        yield from sorted(rows, key=lambda row: part[1:] if (part := row.part) else ())


def with_unreachable_files(listing: Listing, previous: Table | None) -> Listing:
    """Return the listing with the last catalog's rows for known files that could not be listed.

    Such a file counts as removed only if it does not exist, or was opened and has no image.
    """
    failures = (file for file in listing.unread if file.status == Status.FAILED)
    failed = {key for key, _, why in failures if not why.startswith(_LASTING_FAILURES)}
    rows = _earlier_rows(previous if failed else None)
    known = {row.key: row for row in rows if row.file.key in failed and row.size != REMOVED}
    if not known:
        return listing
    warn_of_kept(len(known))
    kept = {row.file.key for row in known.values()}
    others = (row for row in listing if row.key not in kept)
    return Listing(listing.base, chain(others, known.values()))


def warn_of_kept(files: int) -> None:
    log.warning("%d known images cannot be read just now. They keep their results.", files)


def is_same_file(before: ListedFile, now: ListedFile) -> bool:
    """Compare two listings of a file, ignoring its ctime, which `chmod` also changes."""
    tags = {re.sub(r"^(-?\d+)-\d+(?=\t|$)", r"\1", file.tag) for file in (before, now)}
    return (before.key, before.size) == (now.key, now.size) and len(tags) == 1


def refuse_suspect_removals(previous: Table | None, last_count: int, listing: Listing) -> None:
    """Refuse a listing that lacks over half of the known images, or some in an unreadable folder.

    A lost mount or a wrong path looks like deletion. `last_count` is the last run's number of
    images, which is used if the catalog is damaged.
    """
    known, gone = 0, []
    for row in (row for row in _earlier_rows(previous) if row.size != REMOVED):
        known += 1
        # Other settings take other frames or planes of a file, which is still there.
        same_file = (row.key, row.file.key, f"{row.file.key}#0")
        if all(listing.files.find(key) is None for key in same_file):
            gone.append(row.key)
    before = max(known, last_count)
    left = before - len(gone) if known == before else len(listing.files)
    remedy = "If they were removed on purpose, add --allow-removals."
    if left < before / 2:
        cause = f"{listing.base} now lists only {left} of the {before} images that this store knows"
        raise UsageError(f"{cause}.", f"Check the path and the mount. {remedy}")
    locked = tuple(file.key for file in listing.unread if file.key.endswith("/"))
    if hidden := [key for key in gone if key.startswith(locked)]:
        cause = f"{len(hidden)} known images, such as {hidden[0]}, are in an unreadable folder."
        raise UsageError(cause, f"Check its permissions. {remedy}")
    if gone:
        log.warning("%d images have left the source, such as %s.", len(gone), gone[0])


def _columns(specs: tuple[ArraySpec, ...], rows: Iterable[tuple[str, int, str]]) -> Arrays:
    keys, numbers, texts = zip(*rows, strict=True)
    text = np.dtypes.StringDType()
    columns = np.array(keys, text), np.array(numbers), np.array(texts, text)
    return dict(zip(specs, columns, strict=True))


def _file_units(rest: Iterator[ListedFile]) -> Iterator[TaskOutput]:
    while rows := list(islice(rest, UNIT_FILES)):
        stats = {"listed": sum(row.size != REMOVED for row in rows)}
        if frames := sum(frame_seconds(row) is not None for row in rows):
            stats["frames"] = frames
        yield TaskOutput(_columns(_FILE_ARRAYS, rows), stats)


def _unread_units(rest: Iterator[UnreadFile]) -> Iterator[TaskOutput]:
    while rows := list(islice(rest, 16 * UNIT_FILES)):
        failed = sum(row.status == Status.FAILED for row in rows)
        stats = {"listed": len(rows), "skipped": len(rows) - failed, "failed": failed}
        yield TaskOutput(_columns(_UNREAD_ARRAYS, rows), stats)
