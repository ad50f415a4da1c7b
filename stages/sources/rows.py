"""A source's files as sorted rows, of which millions fit in memory."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple, TypeVar, overload

from findling.storage_schemas.schemas.common import Status

T = TypeVar("T")


class ListedFile(NamedTuple):
    key: str
    size: int
    tag: str


class UnreadFile(NamedTuple):
    key: str
    status: Status
    reason: str


Row = ListedFile | UnreadFile


class SortedRows(Sequence[T]):
    """Distinct rows by key. Each is held as one byte string, in a third of a tuple's memory."""

    def __init__(self, make: Callable[[str, int, str], T], packed: list[bytes]) -> None:
        self._make, self.packed = make, [row for row, _ in groupby(sorted(packed))]

    def __len__(self) -> int:
        return len(self.packed)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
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
