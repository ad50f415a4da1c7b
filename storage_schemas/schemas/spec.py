"""Declares stored arrays, and packs the rows of several images into one ragged array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Bytes = NDArray[np.uint8]

QUICK = -50
"""A zstd level that hardly compresses, and is decoded about as fast as it is copied."""


@dataclass(frozen=True)
class ArraySpec:
    """The schema of a stored array. Within a unit, dimensions of one name have one length."""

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
    """Use `QUICK` for an array that compresses poorly and is read often."""

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtypes.StringDType() if self.dtype == "str" else np.dtype(self.dtype)

    def rows(
        self, name: str, dtype: str, row_dims: tuple[str, ...], meaning: str, **storage: Any
    ) -> "ArraySpec":
        """Declare a ragged array whose rows this array, DIMENSION_count, counts for each image."""
        dims = (self.name.removesuffix("_count"), *row_dims)
        return ArraySpec(name, dtype, dims, meaning, self, **storage)

    def conform(self, values: Array) -> Array:
        """Cast `values` to the declared dtype. Raise a ValueError if they do not fit it."""
        if values.ndim != len(self.dims):
            raise ValueError(f"{self.name} has dimensions {self.dims}, not shape {values.shape}")
        if self.dtype == "str":
            return values.astype(self.numpy_dtype)
        stored = values.astype(self.dtype, copy=False)
        is_float = stored.dtype.kind == "f"
        if not (np.isfinite(stored).all() if is_float else np.array_equal(stored, values)):
            raise ValueError(f"{self.name} holds values that are not a finite {self.dtype}")
        return stored


Arrays = Mapping[ArraySpec, Array]


def pack(images: Sequence[Arrays]) -> dict[ArraySpec, Array]:
    """Join per-image arrays: concatenate the ragged ones, adding counts, and stack the rest."""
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
    """Return the first row of each image, followed by the total number of rows."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def split(values: Array, counts: Array) -> list[Array]:
    return np.split(values, offsets(counts)[1:-1])
