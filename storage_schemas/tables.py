"""Reads the output of one round of a stage as a table whose partitions are its units."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

import numpy as np

from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.io.locations import is_url
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, split
from findling.storage_schemas.units import Unit

T = TypeVar("T")

READ_AHEAD = 16


@dataclass(frozen=True)
class Table:
    """A round's units in order. It holds only paths and statistics, so a task can carry it."""

    files: Files
    record: RoundRecord

    def __len__(self) -> int:
        return len(self.record.units)

    def __getitem__(self, index: int) -> Unit:
        return Unit(self.files, self.record.units[index])

    def __iter__(self) -> Iterator[Unit]:
        return (self[index] for index in range(len(self)))

    @property
    def span(self) -> int:
        return self.record.span

    def total(self, stat: str) -> float:
        return sum(unit.stats.get(stat, 0.0) for unit in self.record.units)

    def rows(self, spec: ArraySpec) -> int:
        return sum(unit.shapes[spec.name][0] for unit in self.record.units)

    def shapes(self, name: str) -> Array:
        """Return (unit, dimension): an array's shape in each unit."""
        return np.array([unit.shapes[name] for unit in self.record.units])

    def spec(self, name: str) -> ArraySpec:
        """Rebuild an array's spec from the store. Only their names tie it to its counts."""
        spec = self[0].stored_spec(name)
        stem = name.replace("_bits", "_byte") if name.endswith("_bits") else spec.dims[0]
        if f"{stem}_count" not in self[0].metadata.shapes or not self.span:
            return spec
        counts = self[0].stored_spec(f"{stem}_count")
        return replace(spec, counts=counts) if counts.dims == ("image",) else spec

    def first_row(self, spec: ArraySpec, image: int) -> int:
        """Return where an image's rows of a ragged array begin, among those of all the units."""
        index, row = divmod(image, self.span)
        within = self[index].view(spec.counts)[:row].sum() if row and spec.counts else 0
        return int(self.shapes(spec.name)[:index, 0].sum() + within)

    def read(self, spec: ArraySpec) -> Array:
        """Concatenate an array over all the units. Use it only for arrays that stay small."""
        return np.concatenate(concurrently(lambda unit: unit.read(spec), self))

    def stream(
        self, read: Callable[[Unit], T], indices: Sequence[int] | None = None
    ) -> Iterator[T]:
        """Yield `read(unit)` for every unit, or for `indices`. Remote units are prefetched."""
        units = list(self) if indices is None else [self[index] for index in indices]
        if not is_url(self.files.url):
            yield from map(read, units)
            return
        for start in range(0, len(units), READ_AHEAD):
            yield from concurrently(read, units[start : start + READ_AHEAD])

    def units_of(self, images: Array) -> dict[int, Array]:
        """Map the index of each unit that has some of these ids to their positions in `images`."""
        order = np.argsort(images, kind="stable")
        indices, starts = np.unique(images[order] // self.span, return_index=True)
        return dict(zip(indices.tolist(), np.split(order, starts[1:]), strict=False))

    def scattered(self, spec: ArraySpec, images: Array) -> Iterator[tuple[Array, Array]]:
        """Yield for each unit some positions in `images`, and those images' rows of `spec`."""
        units = self.units_of(images)
        arrays = self.stream(lambda unit: unit.read(spec), list(units))
        for positions, values in zip(units.values(), arrays, strict=True):
            yield positions, values[images[positions] % self.span]

    def at(self, spec: ArraySpec, images: Array) -> Array:
        """Return the rows of a per-image array for any image ids."""
        row_shape = self.record.units[0].shapes[spec.name][1:]
        values = np.empty((len(images), *row_shape), spec.numpy_dtype)
        for positions, rows in self.scattered(spec, images):
            values[positions] = rows
        return values

    def per_image(self, spec: ArraySpec, images: range) -> list[Array]:
        """Return one array for each image id: its row, or its rows if `spec` is ragged."""
        return [image[spec] for image in self.each_image([spec], images)]

    def each_image(self, specs: Iterable[ArraySpec], images: range) -> list[Arrays]:
        """Return one mapping for each image, from each of `specs` to that image's rows."""
        columns: dict[ArraySpec, list[Array]] = {spec: [] for spec in specs}
        for index in range(images.start // self.span, -(-images.stop // self.span)):
            read = cache(self[index].read)  # ragged arrays often share one array of counts
            for spec, rows in columns.items():
                rows.extend(split(read(spec), read(spec.counts)) if spec.counts else read(spec))
        first = images.start % self.span
        wanted = (rows[first : first + len(images)] for rows in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*wanted, strict=True)]


def joined_shape(shapes: Array) -> tuple[int, ...]:
    """Return the shape of some parts when concatenated, if the narrower ones are padded."""
    return int(shapes[:, 0].sum()), *shapes[:, 1:].max(axis=0, initial=0).tolist()


def spans(images: int, span: int) -> list[range]:
    """Split the ids from 0 to `images` into consecutive ranges of at most `span`."""
    return [range(start, min(start + span, images)) for start in range(0, images, span)]
