"""How an array is declared, and how the rows of several images share one array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

QUICK = -50
"""A zstd level that hardly compresses, and is decoded about as fast as it is copied."""


@dataclass(frozen=True)
class ArraySpec:
    """One stored array. Within a unit, dimensions of one name have one length."""

    name: str
    dtype: str
    """A NumPy name, or "str"."""
    dims: tuple[str, ...]
    meaning: str
    counts: "ArraySpec | None" = None
    """If ragged, the per-image array that says how many consecutive rows each image has."""
    by_row: bool = False
    """Whether a single row can be read without the rest (the array is then one Zarr shard)."""
    zstd_level: int = 1
    """`QUICK` for what shrinks little and is read again and again."""

    @property
    def chunk_key(self) -> str:
        """Where Zarr keeps the array's one chunk, or shard."""
        return "c" + "/0" * len(self.dims)

    def conform(self, values: Array) -> Array:
        """Return `values` in the declared type, refusing what does not fit it."""
        if values.ndim != len(self.dims):
            raise ValueError(f"{self.name} has dimensions {self.dims}, not shape {values.shape}")
        if self.dtype == "str":
            return values.astype(np.dtypes.StringDType())
        stored = values.astype(self.dtype, copy=False)
        is_float = stored.dtype.kind == "f"
        if not (np.isfinite(stored).all() if is_float else np.array_equal(stored, values)):
            raise ValueError(f"{self.name} holds values that are not a finite {self.dtype}")
        return stored


Arrays = Mapping[ArraySpec, Array]


def pack(images: Sequence[Arrays]) -> dict[ArraySpec, Array]:
    """Join the arrays of single images: ragged ones end to end, with counts; the rest stacked."""
    packed: dict[ArraySpec, Array] = {}
    for spec in images[0]:
        values = [image[spec] for image in images]
        if spec.counts is None:
            packed[spec] = np.stack(values)
        else:
            packed[spec] = np.concatenate(values)
            packed[spec.counts] = np.array([len(rows) for rows in values])
    return packed


def unpack(packed: Arrays) -> list[dict[ArraySpec, Array]]:
    """The inverse of `pack`."""
    counts = {spec.counts for spec in packed}
    columns = {
        spec: split(values, packed[spec.counts]) if spec.counts else map(np.asarray, values)
        for spec, values in packed.items()
        if spec not in counts
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def offsets(counts: Array) -> NDArray[np.int64]:
    """Return where each image's rows start, and lastly their total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def split(values: Array, counts: Array) -> list[Array]:
    return np.split(values, offsets(counts)[1:-1])
