"""How far a run has come, from the store alone."""

from collections.abc import Iterator
from itertools import islice

from findling.pipeline.snapshot.file_statuses import troubled_images, unread_files
from findling.pipeline.snapshot.objects import FileStatus
from findling.pipeline.snapshot.snapshot import Snapshot, StoreChangedError
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.io.lease import live_holder
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.records import Failure, RunRecord

FILES_SHOWN = 20


class RunStatus(RunRecord):
    store: str
    holder: str | None
    """The process that holds the store's lease, and so may be writing to it."""
    seconds_left: float | None = None
    """That of the running stage."""
    files: list[FileStatus]
    """Files that failed, then some that were skipped."""


def status(store: Location, *, all_files: bool = False) -> RunStatus:
    """Return a run's state. `files` has the first few that were not read, or all of them."""
    snapshot = Snapshot.of(store)
    holder = live_holder(snapshot.store.files)
    if snapshot.record.state == "running" and holder is None:
        snapshot = Snapshot.of(store)  # it may have ended between the two reads
    result = RunStatus(
        **snapshot.record.model_dump(),
        store=snapshot.store.url,
        holder=None if holder is None else str(holder),
        files=[],
    )
    try:
        result.files = list(islice(_not_read(snapshot), None if all_files else FILES_SHOWN))
    except StoreChangedError:
        pass  # a run has just replaced the list of files; the counts are still those of `record`
    except DamagedError as error:
        if error.unit not in {failure.unit for failure in result.failures}:
            found = Failure.of_damage(error).model_copy(update={"remedy": error.remedy})
            result.failures.append(found)
            result.state = "failed"
    was_killed = holder is None or not holder.is_run
    if result.state == "running" and was_killed:
        result.state = "interrupted"
    for stage in result.stages:
        if stage.state == "running" and was_killed:
            stage.state, stage.seconds_left = "interrupted", None
        if stage.state == "running":
            result.seconds_left = stage.seconds_left
        if any(failure.stage == stage.name for failure in result.failures):
            stage.state = "failed"
    return result


def _not_read(snapshot: Snapshot) -> Iterator[FileStatus]:
    if "catalog" not in snapshot.finished:
        return
    unread = snapshot.table("catalog", "unread")
    if unread.total("failed"):
        yield from (file for file in unread_files(unread) if file.status == "failed")
    counts = snapshot.record.images
    # The manifest of a million images takes a while to read, and is seldom needed.
    has_unread_images = counts.failed + counts.skipped > unread.total("listed")
    if has_unread_images and snapshot.record.image_stage in snapshot.finished:
        yield from troubled_images(snapshot.catalog, snapshot.images)
    yield from (file for file in unread_files(unread) if file.status == "skipped")
