"""Encodes arrays as Zarr chunks and shards, and decodes them.

Zarr does the encoding. Decoding bypasses it, since Zarr spends 2 to 4 ms on a chunk of any size and
a third of a second on being imported. A chunk is compressed with zstd. A shard is its chunks
followed by an index of (offset, length) pairs. Each chunk and each index ends in its CRC-32C.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, Zstd

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.io.locations import is_url
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec

GAP_BYTES = 48 << 10
"""Rows less than this far apart are fetched in one request, with the bytes between them."""
_CRC_RESIDUE = 0x48674BC7
"""The CRC-32C of any data followed by its own CRC-32C. Comparing with it avoids a copy."""


def encode(arrays: Arrays) -> dict[str, bytes]:
    """Return the Zarr files of the arrays, by key. Each array is one chunk or one shard."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec
    from zarr.storage import MemoryStore

    encoded: dict[str, bytes] = {}
    for spec, computed in arrays.items():
        values, written = spec.conform(computed), dict[str, Any]()
        whole = tuple(max(length, 1) for length in values.shape)
        dtype: Any = str if spec.dtype == "str" else spec.dtype
        array = zarr.create_array(
            MemoryStore(written),
            shape=values.shape,
            dtype=dtype,
            chunks=(1, *whole[1:]) if spec.by_row else whole,
            shards=whole if spec.by_row else None,
            compressors=[ZstdCodec(level=spec.zstd_level), Crc32cCodec()],
            dimension_names=spec.dims,
            attributes={"meaning": spec.meaning},
            config={"write_empty_chunks": True},  # so that an absent chunk always means damage
        )
        if values.size:
            array[...] = values
        encoded |= {f"{spec.name}/{key}": data.to_bytes() for key, data in written.items()}
    return encoded


@dataclass(frozen=True)
class ArrayReader:
    """Reads one array of a unit. The values may be read-only. Damage raises a DamagedError."""

    files: Files
    unit: UnitMetadata
    spec: ArraySpec

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unit.shapes[self.spec.name]

    def whole(self) -> Array:
        if 0 in self.shape:
            return self.spec.conform(np.zeros(self.shape))
        data = self._fetch()
        if self.spec.by_row:
            return np.stack(self._decode_rows(data, self.index(data)))
        return self._decode(data, self.shape)

    def index(self, shard: bytes | None = None) -> Array:
        """Return the index of a `by_row` array, (row, 2): each row's offset and length in bytes."""
        start = -(16 * self.shape[0] + 4)
        data = self._fetch(start) if shard is None else shard[start:]
        return np.frombuffer(self._checked(data), "<u8").reshape(-1, 2)

    def rows(self, rows: Sequence[int]) -> list[Array]:
        """Return some rows of a `by_row` array, with byte-range requests."""
        return read_rows([(self, self.index()[rows])])

    def _read_run(self, entries: Array) -> list[Array]:
        first = int(entries[0, 0])
        return self._decode_rows(self._fetch(first, int(entries[-1].sum())), entries, first)

    def _decode_rows(self, data: bytes, entries: Array, first: int = 0) -> list[Array]:
        chunks = (data[at - first : at - first + length] for at, length in entries.tolist())
        return [self._decode(chunk, self.shape[1:]) for chunk in chunks]

    def _decode(self, chunk: bytes, shape: Sequence[int]) -> Array:
        data = Zstd().decode(self._checked(chunk))
        try:
            if self.spec.dtype == "str":
                return np.asarray(VLenUTF8().decode(data), self.spec.numpy_dtype).reshape(shape)
            return np.frombuffer(data, self.spec.numpy_dtype.newbyteorder("<")).reshape(shape)
        except ValueError:  # a sound chunk, but of another array
            raise self._damage(" is corrupt") from None

    def _fetch(self, start: int | None = None, end: int | None = None) -> bytes:
        chunk = "/c" + "/0" * len(self.shape)
        data = self.files.read(f"{self.unit.path}/{self.spec.name}{chunk}", start, end)
        if not data:
            raise self._damage(f"{chunk} is {'missing' if data is None else 'cut short'}")
        return data

    def _checked(self, data: bytes) -> memoryview:
        if len(data) <= 4 or google_crc32c.value(data) != _CRC_RESIDUE:
            raise self._damage(" is corrupt")
        return memoryview(data)[:-4]

    def _damage(self, what: str) -> DamagedError:
        return DamagedError(f"{self.unit.path}/{self.spec.name}{what}.", self.unit.path)


def read_rows(wanted: Sequence[tuple[ArrayReader, Array]]) -> list[Array]:
    """Return the rows of several shards. Each reader comes with the wanted rows of its `index`."""
    runs = []
    for reader, entries in wanted:
        starts, lengths = entries.astype(np.int64).T
        gaps = starts[1:] - (starts + lengths)[:-1]
        breaks = np.flatnonzero((gaps < 0) | (gaps > GAP_BYTES)) + 1
        runs += [(reader, run) for run in np.split(entries, breaks)]
    apply = concurrently if runs and is_url(runs[0][0].files.url) else map
    return [row for rows in apply(lambda run: run[0]._read_run(run[1]), runs) for row in rows]
