"""Reads, writes and lists files on a disk or in object storage. Writes are atomic."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from findling.storage_schemas.io import disk
from findling.storage_schemas.io.connections import filesystem as filesystem
from findling.storage_schemas.io.connections import is_s3
from findling.storage_schemas.io.disk import PARTIAL_SUFFIX as PARTIAL_SUFFIX
from findling.storage_schemas.io.error_translation import explained as explained
from findling.storage_schemas.io.locations import is_url

T = TypeVar("T")
R = TypeVar("R")
Entry = tuple[str, Mapping[str, Any]]

_guards: dict[str, Callable[[], None]] = {}


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `function` over `items` in a thread pool, keeping their order. It is meant for I/O."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def objects_below(url: str, *, recursive: bool) -> Iterator[Entry]:
    """Yield the objects below a prefix, each by its relative key, with fsspec's details."""
    entries = _entries(url, recursive=recursive, patient=False)
    return ((key, info) for key, info in entries if info["type"] == "file")


def _entries(url: str, *, recursive: bool, patient: bool) -> Iterator[Entry]:
    """Yield the files below a folder or prefix and, unless `recursive`, its folders."""
    fs, path = filesystem(url, patient=patient)
    if not is_s3(url):
        if recursive and fs.isfile(path):  # adlfs's `find` would give no details
            return
        for info in fs.find(path, detail=True).values() if recursive else fs.ls(path, detail=True):
            if info["name"].startswith(f"{path}/"):
                yield info["name"].removeprefix(f"{path}/"), info
        return
    # By page: fsspec would hold a kilobyte for every object, and start again when one page fails.
    bucket, _, prefix = f"{path}/".partition("/")
    request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
    while True:
        page = fs.call_s3("list_objects_v2", **request, **fs.req_kw)
        for info in page.get("Contents", ()):
            yield info["Key"].removeprefix(prefix), {**info, "type": "file", "size": info["Size"]}
        for info in page.get("CommonPrefixes", ()):
            yield info["Prefix"].removeprefix(prefix), {"type": "directory"}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


@dataclass(frozen=True)
class Files:
    """The files under one folder or prefix. It holds only the URL, so a task can carry it."""

    url: str
    patient: bool = True
    """Whether the service is known to exist. If not, a first request gives up within seconds."""

    @contextlib.contextmanager
    def guarded(self, guard: Callable[[], None]) -> Iterator[None]:
        """Call `guard` before each retry of a write or delete here. It may raise to stop it."""
        _guards[self.url] = guard
        try:
            yield
        finally:
            _guards.pop(self.url, None)

    @contextlib.contextmanager
    def _at(self, action: str, key: str) -> Iterator[tuple[Any, str]]:
        guard = _guards.get(self.url) if action in ("write", "delete") else None
        fs, root = filesystem(self.url, patient=self.patient, before_retry=guard)
        with explained(action, f"{self.url}/{key}".rstrip("/")):
            yield fs, f"{root}/{key}".rstrip("/")

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return a file's bytes, or None if it is absent."""
        with contextlib.suppress(FileNotFoundError), self._at("read", key) as (fs, path):
            if start and start < 0 and not is_s3(self.url):  # Azure cannot count from the end
                start = max(fs.size(path) + start, 0)
            return bytes(fs.cat_file(path, start=start, end=end))
        return None

    def write(self, key: str, data: bytes, *, durable: bool = False) -> None:
        """Replace a file atomically. A `durable` write also survives a power cut."""
        with self._at("write", key) as (fs, path):
            if is_url(self.url):
                fs.pipe_file(path, data)
            else:
                disk.replace(Path(path), data, durable=durable)

    def create(self, key: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several racing callers, one gets True."""
        with contextlib.suppress(FileExistsError), self._at("write", key) as (fs, path):
            if is_url(self.url):
                fs.pipe_file(path, data, mode="create")
            else:
                disk.create(Path(path), data)
            return True
        return False

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names of the files and folders directly in `folder`."""
        url = f"{self.url}/{folder}".rstrip("/")
        with contextlib.suppress(FileNotFoundError), explained("list", url):
            if not is_url(url):
                return sorted(os.listdir(url))
            entries = _entries(url, recursive=False, patient=self.patient)
            return sorted({name.rstrip("/") for name, _ in entries} - {""})
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below `folder`, by its key relative to `folder`."""
        with explained("list", url := f"{self.url}/{folder}".rstrip("/")):
            entries = _entries(url, recursive=True, patient=self.patient)
            return {key: info["size"] for key, info in entries if key.rpartition("/")[2]}

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._at("delete", key) as (fs, path):
            fs.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        if is_url(self.url):
            concurrently(self.remove, [posixpath.join(folder, key) for key in self.sizes(folder)])
            return
        with contextlib.suppress(FileNotFoundError), self._at("delete", folder) as (_, path):
            shutil.rmtree(path)
