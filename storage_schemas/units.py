"""Writes and reads units. A unit is one task's output: a Zarr group named by its content hash.

A unit never changes. Two workers that race on a task write either the same bytes or different
groups, so results cannot mix. The group's metadata is written last, and marks the unit as done.
"""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.fingerprint import content_digest
from findling.storage_schemas.io.chunks import ArrayReader, encode
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files, concurrently
from findling.storage_schemas.records import GROUP_FILE, Stats, UnitMetadata
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec


@dataclass(frozen=True)
class TaskOutput:
    """What a task returns, to be stored as a unit."""

    arrays: Arrays
    stats: Stats = field(default_factory=dict)
    """A few numbers that are sent back to the stage's `run` and `inspect`, unlike the arrays.

    "listed", "ok", "skipped" and "failed" are reserved: they add up to the run's counts of files.
    """
    provisional: bool = False


def _array_of(key: str) -> str:
    return key.partition("/")[0]


def write_unit(files: Files, stem: str, output: TaskOutput, started: float) -> UnitMetadata:
    """Store a unit at STEM-DIGEST. `started` is the `time.perf_counter` when its task began."""
    encoded = encode(output.arrays)
    path = f"{stem}-{content_digest(encoded)}"
    concurrently(lambda key: files.write(f"{path}/{key}", encoded[key]), encoded)
    sizes = {spec.name: 0 for spec in output.arrays}
    for key, data in encoded.items():
        sizes[_array_of(key)] += len(data)
    metadata = UnitMetadata(
        path=path,
        shapes={spec.name: values.shape for spec, values in output.arrays.items()},
        sizes=sizes,
        seconds=round(time.perf_counter() - started, 4),
        stats={name: float(value) for name, value in output.stats.items()},
        provisional=output.provisional,
    )
    files.write(f"{path}/{GROUP_FILE}", metadata.encode())
    return metadata


def is_unit_name(name: str) -> bool:
    return re.fullmatch(r"\w+-\d{6,}-[0-9a-f]{12}-[0-9a-f]{12}", name) is not None


def read_marker(files: Files, path: str) -> UnitMetadata | None:
    """Return the metadata of the unit at `path`, or None if it is not known to be done."""
    try:
        return UnitMetadata.decode(files.read(f"{path}/{GROUP_FILE}") or b"", path)
    except DamagedError:
        return None


def copy_unit(origin: "Unit", target: Files) -> None:
    path = origin.metadata.path
    remove_unit(target, path)
    for key, data in (origin.contents() | {GROUP_FILE: origin.metadata.encode()}).items():
        target.write(f"{path}/{key}", data, durable=True)


def remove_unit(files: Files, path: str) -> None:
    files.remove(f"{path}/{GROUP_FILE}")  # first, so that a half-removed unit is not done
    files.remove_folder(path)


@dataclass(frozen=True)
class Unit:
    """A finished unit, for reading."""

    files: Files
    metadata: UnitMetadata

    def read(self, spec: ArraySpec, rows: Sequence[int] | Array | None = None) -> Array:
        """Return a whole array, or some rows of it. A missing chunk raises a DamagedError."""
        if rows is not None:
            if spec.by_row and len(rows):
                return np.stack(self.shard(spec).rows(list(rows)))
            return self.read(spec)[np.asarray(rows, dtype=np.int64)]
        return np.require(self.view(spec), requirements="W")

    def shard(self, spec: ArraySpec) -> ArrayReader:
        return ArrayReader(self.files, self.metadata, spec)

    def view(self, spec: ArraySpec) -> Array:
        """Return a whole array without the copy that `read` may make. It may be read-only."""
        return self.shard(spec).whole()

    def stored_spec(self, name: str) -> ArraySpec:
        """Rebuild an array's spec from its Zarr metadata."""
        key = f"{self.metadata.path}/{name}/{GROUP_FILE}"
        try:
            metadata = json.loads(self.files.read(key) or b"")
            stored_type = metadata["data_type"]
            return ArraySpec(
                name,
                "str" if stored_type == "string" else np.dtype(stored_type).name,
                tuple(metadata["dimension_names"]),
                metadata["attributes"]["meaning"],
                by_row=metadata["codecs"][0]["name"] == "sharding_indexed",
            )
        except (ValueError, LookupError, TypeError):
            raise DamagedError(f"{key} is missing or corrupt.", self.metadata.path) from None

    def contents(self) -> dict[str, bytes]:
        """Return the files of the unit's arrays, by key."""
        path, strays = self.metadata.path, (PARTIAL_SUFFIX, ".DS_Store")
        return {
            key: self.files.read(f"{path}/{key}") or b""
            for key in self.files.sizes(path)
            if _array_of(key) in self.metadata.shapes and not key.endswith(strays)
        }

    def damage(self) -> DamagedError | None:
        """Read every byte back, and return an error that names what is wrong, if anything is."""
        path = self.metadata.path
        if content_digest(self.contents()) != self.metadata.digest:
            try:
                for name in self.metadata.shapes:
                    self.view(self.stored_spec(name))  # most damage can be named more exactly
            except DamagedError as error:
                return error
            return DamagedError(f"{path} does not match its checksum.", path)
        if read_marker(self.files, path) is None:
            return DamagedError(f"{path}/{GROUP_FILE} is missing or corrupt.", path)
        return None


def damage_among(files: Files, units: Sequence[UnitMetadata]) -> list[DamagedError]:
    found = concurrently(Unit.damage, [Unit(files, unit) for unit in units])
    return [error for error in found if error]
