"""Stores millions of (key, number, text) rows as sorted columns, in a third of a list's memory."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from findling.storage_schemas.schemas.spec import Array

Row = TypeVar("Row", bound=tuple[str, int, str])

BATCH = 16_384
_TYPES: tuple[Any, ...] = (np.dtypes.StringDType(), np.dtype(np.int64), np.dtypes.StringDType())


class Columns(Sequence[Row]):
    def __init__(self, make: Callable[[str, int, str], Row], columns: Sequence[Array]) -> None:
        self._make, self._columns = make, columns

    @staticmethod
    def of(make: Callable[[str, int, str], Row], rows: Sequence[Row]) -> "Columns[Row]":
        return rows if isinstance(rows, Columns) else ColumnsBuilder(make, rows).finish()

    def __len__(self) -> int:
        return len(self._columns[0])

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice | Array) -> list[Row]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self[np.array([index])][0]
        return list(map(self._make, *(column[index].tolist() for column in self._columns)))

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), BATCH):
            yield from self[start : start + BATCH]

    def take(self, positions: Array) -> Iterator[Row]:
        for start in range(0, len(positions), BATCH):
            yield from self[positions[start : start + BATCH]]

    def positions(self, keys: Iterable[str]) -> Array:
        """Return where each key is, or -1. Quickest if they come in order."""
        own, found, guess = self._columns[0], [], 0
        for key in keys:
            at = guess if guess < len(own) and own[guess] == key else bisect_left(own, key)
            is_there = at < len(own) and own[at] == key
            found.append(at if is_there else -1)
            guess = at + is_there
        return np.array(found, np.int64)


class ColumnsBuilder(Generic[Row]):
    def __init__(self, make: Callable[[str, int, str], Row], rows: Iterable[Row] = ()) -> None:
        self._make, self._pending = make, list[Row]()
        self._batches = [[np.zeros(0, dtype)] for dtype in _TYPES]
        for row in rows:
            self.append(row)

    def append(self, row: Row) -> None:
        self._pending.append(row)
        if len(self._pending) >= BATCH:
            self._pack()

    def finish(self, without_prefixes: Iterable[str] = ()) -> Columns[Row]:
        """Return the rows sorted by key, without duplicates. This can be called only once."""
        self._pack()
        keys = self._pop_column()
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_kept = np.ones(len(keys), bool)
        is_kept[1:] = keys[1:] != keys[:-1]
        for prefix in without_prefixes:
            end = bisect_left(keys, True, key=lambda key: key[: len(prefix)] > prefix)
            is_kept[bisect_left(keys, prefix) : end] = False
        if not is_kept.all():
            keys, order = keys[is_kept], order[is_kept]
        return Columns(self._make, [keys, self._pop_column()[order], self._pop_column()[order]])

    def _pack(self) -> None:
        columns = zip(*self._pending, strict=True)
        for batches, dtype, values in zip(self._batches, _TYPES, columns, strict=False):
            batches.append(np.array(values, dtype))
        self._pending = []

    def _pop_column(self) -> Array:
        return np.concatenate(self._batches.pop(0))
