"""Frees the space of what a store no longer uses."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from findling.pipeline.registry import METHODS, load_method
from findling.storage_schemas.errors import DiskFullError
from findling.storage_schemas.fingerprint import is_fingerprint
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files, concurrently
from findling.storage_schemas.io.locations import Location, is_url
from findling.storage_schemas.records import GROUP_FILE, RunRecord
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.units import is_unit_name, remove_unit


@dataclass(frozen=True)
class CleanResult:
    units: int
    bytes: int


@dataclass(frozen=True)
class _Deletion:
    run: Callable[[], None]
    units: int = 0
    bytes: int = 0


def clean(store: Location, *, dry_run: bool = False) -> CleanResult:
    """Delete what finished stages have superseded, and the partial files of killed runs.

    Whatever an unfinished stage has stored stays, since it may yet be used. So do files that
    findling did not write.
    """
    opened = Store.at(store)
    record = opened.record()
    done: list[_Deletion] = []
    one_by_one: Iterator[_Deletion] | None = None
    with contextlib.ExitStack() as stack:
        while (held := _lease_if_room(stack, opened.files)) is None and not dry_run:
            # The disk is too full for a lease, so no other writer can start either. Delete one
            # thing, and then try for the lease again.
            if one_by_one is None or record != opened.record():
                record = opened.record()
                one_by_one = iter([each for batch in _batches(opened, record) for each in batch])
                continue  # listing took time, so try for the lease again
            if (deletion := next(one_by_one, None)) is None:
                return _total(done)
            deletion.run()
            done.append(deletion)

        def delete(deletion: _Deletion) -> None:
            if held and not dry_run:
                held.confirm()
                deletion.run()

        for batch in list(_batches(opened, opened.record())):
            concurrently(delete, batch)
            done += batch
    return _total(done)


def _total(done: list[_Deletion]) -> CleanResult:
    return CleanResult(sum(each.units for each in done), sum(each.bytes for each in done))


def _lease_if_room(stack: contextlib.ExitStack, files: Files) -> lease.Lease | None:
    try:
        return stack.enter_context(lease.hold(files, "clean"))
    except DiskFullError:
        lease.remove_dead(files)
        return None


def _batches(store: Store, record: RunRecord) -> Iterator[list[_Deletion]]:
    """Yield the deletions in order. Those of one batch can run at once."""
    files = store.files
    superseded = list(_superseded(store, record))
    superseded_units = {path for _, _, paths in superseded for path in paths}
    yield [
        _Deletion(partial(files.remove, key), bytes=size)
        for key, size in _partial_files(files)
        if "/".join(key.split("/")[:3]) not in superseded_units
    ]

    def unit_deletion(path: str) -> _Deletion:
        return _Deletion(partial(remove_unit, files, path), 1, sum(files.sizes(path).values()))

    for folder, is_current, paths in superseded:
        if not is_current:  # the manifest goes first: it must never name a missing unit
            yield [_Deletion(partial(files.remove, f"{folder}/{GROUP_FILE}"))]
        yield concurrently(unit_deletion, paths)
        if not is_current:
            yield [_Deletion(partial(_remove_if_empty, files, folder))]
    if all(stage.state == "complete" for stage in record.stages):
        unused = _stage_names(stateful=False) - {stage.name for stage in record.stages}
        yield [_Deletion(partial(_remove_if_empty, files, stage)) for stage in unused]


def _remove_if_empty(files: Files, group: str) -> None:
    if files.names(group) in ([], [GROUP_FILE]):
        files.remove_folder(group)


def _stage_names(*, stateful: bool) -> set[str]:
    """Return the stages of every method and release, with or without the stateful ones."""
    methods = [load_method(name) for name in METHODS]
    stages = [stage for each in methods for stage in (*each.stages(), *each.post_stages())]
    names = {stage.name for stage in stages if stateful or not stage.stateful}
    return names.union(*(each.retired_stages for each in methods))


def _partial_files(files: Files) -> Iterator[tuple[str, int]]:
    """Yield (key, bytes), but not of hidden files or other folders, which an export may own."""
    if is_url(files.url):  # an upload leaves none
        return
    root = Path(files.url)
    for folder in ("", *(f"{stage}/**/" for stage in sorted(_stage_names(stateful=True)))):
        for path in root.glob(f"{folder}[!.]*{PARTIAL_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # as when our own lease is renewed
                yield path.relative_to(root).as_posix(), path.lstat().st_size


def _superseded(store: Store, record: RunRecord) -> Iterator[tuple[str, bool, list[str]]]:
    """Yield each stage folder to tidy, whether it is in use, and its superseded units."""
    files = store.files
    finished = [stage for stage in record.stages if stage.state == "complete"]
    current = {stage_folder(s): {unit.path for unit in store.manifest(s).units} for s in finished}
    stages = {stage.name for stage in finished}
    # Another method's stages are superseded too, but not the stateful ones: they hold user data.
    if len(finished) == len(record.stages):
        stages |= _stage_names(stateful=False)
    for stage in sorted(stages):
        for folder in (f"{stage}/{name}" for name in files.names(stage) if is_fingerprint(name)):
            paths = {f"{folder}/{name}" for name in files.names(folder) if is_unit_name(name)}
            yield folder, folder in current, sorted(paths - current.get(folder, set()))
