"""Reads single rows of a `by_row` array straight from its shard."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from findling.storage_schemas.chunks import checked, index_bytes, shard_index, unpack
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.locations import is_url
from findling.storage_schemas.spec import Array, ArraySpec

if TYPE_CHECKING:
    from findling.storage_schemas.units import Unit


class ShardReader:
    def __init__(self, unit: "Unit", spec: ArraySpec) -> None:
        self._unit = unit
        count, *self._row_shape = unit.receipt.shapes[spec.name]
        self._dtype = spec.dtype
        self._key = f"{unit.receipt.path}/{spec.name}/{spec.chunk_key}"
        self._index = shard_index(self._checked(-index_bytes(count), None))

    def rows(self, rows: Sequence[int]) -> list[Array]:
        """Return read-only rows. Raises a DamagedError if one is missing or corrupt."""
        if is_url(self._unit.files.url):
            return concurrently(self._row, rows)
        return [self._row(row) for row in rows]

    def _row(self, row: int) -> Array:
        start, length = self._index[row].tolist()
        return unpack(self._checked(start, start + length), self._dtype, self._row_shape)

    def _checked(self, start: int, end: int | None) -> bytes:
        data = self._unit.files.read(self._key, start, end)
        if data is None or len(data) != (-start if end is None else end - start):
            state = "missing" if data is None else "cut short"
            raise DamagedError(f"{self._key} is {state}.", self._unit.receipt.path)
        try:
            return checked(data)
        except RuntimeError:
            raise DamagedError(f"{self._key} is corrupt.", self._unit.receipt.path) from None
