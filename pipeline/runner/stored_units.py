"""Finds the units that a stage has already stored, with one listing of its folder."""

from collections import defaultdict
from functools import partial

from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.records import Manifest, UnitMetadata
from findling.storage_schemas.units import is_unit_name, read_marker


class StoredUnits:
    """A unit's path is STEM-CONTENT, and its stem is FOLDER/ROUND-INDEX-INPUTS."""

    def __init__(self, files: Files, folder: str, previous: Manifest | None = None) -> None:
        self._files = files
        self._paths: dict[str, list[str]] = defaultdict(list)
        for name in files.names(folder):
            if is_unit_name(name):
                self._paths[f"{folder}/{name.rpartition('-')[0]}"].append(f"{folder}/{name}")
        # A manifest spares reading the markers, unless it is known to name a damaged unit.
        intact = previous.units if previous and previous.inputs is not None else []
        self._in_manifest = {unit.path: unit for unit in intact}

    @property
    def stems(self) -> list[str]:
        return sorted(self._paths)

    def paths(self, stem: str) -> list[str]:
        """Return the paths of the units with this stem, finished or not."""
        return self._paths.get(stem, [])

    def has(self, unit: UnitMetadata) -> bool:
        return unit.path in self.paths(unit.path.rpartition("-")[0])

    def find(self, stem: str) -> UnitMetadata | None:
        """Return a finished unit with this stem, preferring one that met no transient error."""
        units = [
            self._in_manifest.get(path) or read_marker(self._files, path)
            for path in self.paths(stem)
        ]
        return min(
            filter(None, units),
            key=lambda unit: (unit.provisional, unit.path not in self._in_manifest),
            default=None,
        )

    def finished(self) -> list[UnitMetadata]:
        """Return every finished unit, whatever inputs it was made from."""
        paths = [path for stem in self.stems for path in self.paths(stem)]
        return list(filter(None, concurrently(partial(read_marker, self._files), paths)))
