"""A source's files as sorted rows, of which millions fit in memory."""

import hashlib
import json
import os
import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeVar

from findling.storage_schemas.io.locations import is_url
from findling.storage_schemas.schemas.common import Status

T = TypeVar("T")
Refusal = tuple[Status, str]


class Part(NamedTuple):
    """Where an image lies within a container, such as an archive."""

    size: int
    offset: int
    address: list[Any]
    """Whatever else that kind of container needs to read it."""


class ListedFile(NamedTuple):
    """A file, or a part of one. A part's tag is its file's, a tab, and where it lies, in JSON."""

    key: str
    size: int
    tag: str

    def with_part(self, key: str, part: Part | Refusal) -> "Row":
        if not isinstance(part, Part):
            return UnreadFile(key, *part)
        place = json.dumps([len(self.key), self.size, *part[1:]], separators=(",", ":"))
        return ListedFile(key, part.size, f"{self.tag}\t{place}")

    @property
    def part(self) -> Part | None:
        place = self.tag.partition("\t")[2]
        return Part(self.size, *json.loads(place)[2:]) if place else None

    @property
    def file(self) -> "ListedFile":
        """The container of a part, or else this file itself."""
        tag, _, place = self.tag.partition("\t")
        key_length, size = json.loads(place)[:2] if place else (None, self.size)
        return ListedFile(self.key[:key_length], size, tag)


class UnreadFile(NamedTuple):
    key: str
    status: Status
    reason: str


Row = ListedFile | UnreadFile


def suffix(key: str) -> str:
    return posixpath.splitext(key)[1].lower()


def locate(base: str, key: str) -> str:
    """Return the path or URL of a key. A key list may also hold absolute ones."""
    if is_url(key) or (os.path.isabs(key) and not is_url(base)):
        return key
    return f"{base}/{key}"


class SortedRows(Sequence[T]):
    """Distinct rows by key. Each is held as one byte string, in a third of a tuple's memory."""

    def __init__(self, make: Callable[[str, int, str], T], packed: list[bytes]) -> None:
        self._make, self.packed = make, [row for row, _ in groupby(sorted(packed))]

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        key, number, text, _ = self.packed[index].decode().rsplit("\0", 3)
        return self._make(key, int(number), text)

    def find(self, key: str) -> int | None:
        start = f"{key}\0".encode()
        position = bisect_left(self.packed, start)
        is_there = position < len(self) and self.packed[position].startswith(start)
        return position if is_there else None


class Listing:
    """The `files` to read, and those left `unread`. Keys are relative to `base`."""

    def __init__(self, base: str, rows: Iterable[Row]) -> None:
        packed: dict[type, list[bytes]] = {ListedFile: [], UnreadFile: []}
        for row in rows:
            packed[type(row)].append("{}\0{:d}\0{}\0".format(*row).encode())
        self.base = base
        self.files = SortedRows(ListedFile, packed[ListedFile])
        self.unread = SortedRows(
            lambda key, status, reason: UnreadFile(key, Status(status), reason), packed[UnreadFile]
        )

    def __iter__(self) -> Iterator[Row]:
        return chain(self.files, self.unread)

    @cached_property
    def digest(self) -> str:
        running = hashlib.sha256()
        for row in chain(self.files.packed, self.unread.packed):
            running.update(row)
        return running.hexdigest()
