"""Each listed file's status and reason, from the catalog and the stage that read the images."""

from collections.abc import Iterator
from functools import lru_cache

from findling.pipeline.snapshot.objects import FileStatus
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import Status
from findling.storage_schemas.tables import Table


def _file_status(key: str, status: int, reason: str) -> FileStatus:
    if status == Status.OK:
        return FileStatus(key, "ok", reason)
    return FileStatus(key, "skipped" if status == Status.SKIPPED else "failed", reason)


def unread_files(unread: Table) -> Iterator[FileStatus]:
    specs = (arrays.UNREAD_KEY, arrays.UNREAD_STATUS, arrays.UNREAD_REASON)
    for unit in unread:
        yield from map(_file_status, *(unit.read(spec).tolist() for spec in specs))


def image_statuses(catalog: Table, images: Table, *stats: str) -> Iterator[FileStatus]:
    """Yield each image's status. With `stats`, skip the blocks where those counts are all zero."""
    keys_of = lru_cache(1)(lambda index: catalog[index].read(arrays.KEY).tolist())
    for block, unit in enumerate(images):
        if stats and not any(unit.metadata.stats.get(stat) for stat in stats):
            continue
        index, first = divmod(block * images.span, catalog.span)
        rows = zip(
            keys_of(index)[first:], unit.read(arrays.STATUS), unit.read(arrays.REASON), strict=False
        )
        yield from (_file_status(*row) for row in rows if row[1] != Status.REMOVED)


def troubled_images(catalog: Table, images: Table) -> Iterator[FileStatus]:
    """Yield the images that failed, then those that were skipped."""
    for status in ("failed", "skipped"):
        yield from (f for f in image_statuses(catalog, images, status) if f.status == status)
