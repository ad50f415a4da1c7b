"""Encodes arrays as Zarr chunks and shards, and decodes them.

Zarr does the encoding. Decoding bypasses it, since Zarr spends 2 to 4 ms on a chunk of any size and
a third of a second on being imported. A chunk is compressed with zstd. A shard is its chunks
followed by an index of (offset, length) pairs. Each chunk and each index ends in its CRC-32C.
"""

from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, Zstd

from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec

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


def decode(data: bytes, spec: ArraySpec, shape: tuple[int, ...]) -> Array:
    """Return a chunk's or shard's array, maybe read-only. Raises RuntimeError or ValueError."""
    if not spec.by_row:
        return unpack(checked(data), spec.dtype, shape)
    index = shard_index(checked(data[-index_bytes(shape[0]) :])).tolist()
    return np.stack(
        [unpack(checked(data[at : at + length]), spec.dtype, shape[1:]) for at, length in index]
    )


def checked(data: bytes) -> memoryview:
    """Return `data` without its checksum; raise a RuntimeError if that is wrong."""
    if len(data) <= 4 or google_crc32c.value(data) != _CRC_RESIDUE:
        raise RuntimeError("wrong CRC-32C")
    return memoryview(data)[:-4]


def unpack(compressed: memoryview, dtype: str, shape: Sequence[int]) -> Array:
    """Return a chunk's values, perhaps read-only."""
    data = Zstd().decode(compressed)
    if dtype == "str":
        return np.asarray(VLenUTF8().decode(data), np.dtypes.StringDType()).reshape(shape)
    return np.frombuffer(data, dtype=np.dtype(dtype).newbyteorder("<")).reshape(shape)


def index_bytes(rows: int) -> int:
    return 16 * rows + 4


def shard_index(data: memoryview) -> Array:
    return np.frombuffer(data, dtype="<u8").reshape(-1, 2)
