"""Reads single rows of a `by_row` array straight from its shard.

Zarr spends 2 to 4 ms of processor time on a row, whatever its size. That is too much for a reader
that wants thousands of scattered rows, so this one follows the format itself: a shard is its
chunks, then an index of (offset, length) pairs, and each of those ends in its CRC-32C.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numcodecs import Zstd
from numcodecs.checksum32 import CRC32C

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.locations import is_url
from findling.storage_schemas.spec import Array, ArraySpec

if TYPE_CHECKING:
    from findling.storage_schemas.units import Unit

_INDEX_ENTRY_BYTES = 16
_CHECKSUM_BYTES = 4


class ShardReader:
    def __init__(self, unit: "Unit", spec: ArraySpec) -> None:
        self._unit = unit
        count, *self._row_shape = unit.receipt.shapes[spec.name]
        self._dtype = np.dtype(spec.dtype).newbyteorder("<")
        self._key = f"{unit.receipt.path}/{spec.name}/{spec.chunk_key}"
        index = self._checked(-(count * _INDEX_ENTRY_BYTES + _CHECKSUM_BYTES), None)
        self._index = np.frombuffer(index, dtype="<u8").reshape(count, 2)

    def rows(self, rows: Sequence[int]) -> list[Array]:
        """Return read-only rows. Raises a DamagedError if one is missing or corrupt."""
        if is_url(self._unit.files.url):
            return concurrently(self._row, rows)
        return [self._row(row) for row in rows]

    def _row(self, row: int) -> Array:
        start, length = self._index[row].tolist()
        data = Zstd().decode(self._checked(start, start + length))
        return np.frombuffer(data, dtype=self._dtype).reshape(self._row_shape)

    def _checked(self, start: int, end: int | None) -> bytes:
        data = self._unit.files.read(self._key, start, end)
        if data is None or len(data) != (-start if end is None else end - start):
            state = "missing" if data is None else "cut short"
            raise DamagedError(f"{self._key} is {state}.", self._unit.receipt.path)
        try:
            return bytes(CRC32C(location="end").decode(data))
        except RuntimeError:
            raise DamagedError(f"{self._key} is corrupt.", self._unit.receipt.path) from None
