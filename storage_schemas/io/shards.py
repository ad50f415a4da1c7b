"""Reads single rows of a `by_row` array from its Zarr shard, with byte-range requests."""

from collections.abc import Sequence

import numpy as np

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.io.chunks import checked, index_bytes, shard_index, unpack
from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.io.locations import is_url
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.schemas.spec import Array, ArraySpec

GAP_BYTES = 48 << 10
"""Rows less than this far apart are fetched in one request, with the bytes between them."""


class ShardReader:
    def __init__(self, files: Files, unit: UnitMetadata, spec: ArraySpec) -> None:
        self._files, self._unit_path = files, unit.path
        self._count, *self._row_shape = unit.shapes[spec.name]
        self._dtype = spec.dtype
        self._key = f"{unit.path}/{spec.name}/{spec.chunk_key}"

    def index(self) -> Array:
        """Return the shard's index, (row, 2): each row's offset and length in bytes."""
        return shard_index(self._checked(self._fetch(-index_bytes(self._count), None)))

    def rows(self, rows: Sequence[int]) -> list[Array]:
        """Return read-only rows. Raises a DamagedError if one is missing or corrupt."""
        return read_rows([(self, self.index()[rows])])

    def _read_run(self, entries: Array) -> list[Array]:
        first = int(entries[0, 0])
        data = self._fetch(first, int(entries[-1].sum()))
        chunks = (data[at - first : at - first + length] for at, length in entries.tolist())
        return [unpack(self._checked(chunk), self._dtype, self._row_shape) for chunk in chunks]

    def _fetch(self, start: int, end: int | None) -> bytes:
        data = self._files.read(self._key, start, end)
        if data is None or len(data) != (-start if end is None else end - start):
            state = "missing" if data is None else "cut short"
            raise DamagedError(f"{self._key} is {state}.", self._unit_path)
        return data

    def _checked(self, data: bytes) -> memoryview:
        try:
            return checked(data)
        except RuntimeError:
            raise DamagedError(f"{self._key} is corrupt.", self._unit_path) from None


def read_rows(wanted: Sequence[tuple[ShardReader, Array]]) -> list[Array]:
    """Return the rows of several shards. Each reader comes with the wanted rows of its `index`."""
    runs = []
    for reader, entries in wanted:
        starts, lengths = entries.astype(np.int64).T
        gaps = starts[1:] - (starts + lengths)[:-1]
        breaks = np.flatnonzero((gaps < 0) | (gaps > GAP_BYTES)) + 1
        runs += [(reader, run) for run in np.split(entries, breaks)]
    apply = concurrently if runs and is_url(runs[0][0]._files.url) else map
    return [row for rows in apply(lambda run: run[0]._read_run(run[1]), runs) for row in rows]
