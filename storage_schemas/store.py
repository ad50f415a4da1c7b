"""A findling store: a Zarr v3 hierarchy of STAGE/FINGERPRINT/UNIT/ARRAY."""

import contextlib
import json
from dataclasses import dataclass

from findling.storage_schemas.errors import DamagedError, FindlingError, StorageError, UsageError
from findling.storage_schemas.fingerprint import is_fingerprint
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files
from findling.storage_schemas.io.lease import LEASE_PREFIX
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.records import (
    FORMAT_VERSION,
    GROUP_FILE,
    Manifest,
    RunRecord,
    StageProgress,
    group_file,
)
from findling.storage_schemas.tables import Table

BACKUP_FOLDER = "findling-backup"


@dataclass(frozen=True)
class Store:
    files: Files

    @classmethod
    def at(cls, location: Location) -> "Store":
        return cls(Files(absolute(location, "The store")))

    @property
    def url(self) -> str:
        return self.files.url

    @property
    def backup(self) -> "Store":
        return Store(Files(f"{self.url}/{BACKUP_FOLDER}"))

    def find_record(self) -> RunRecord | None:
        """Return the run's record, or None if the location is empty. Raise if it is no store."""
        first_contact = Files(self.url, patient=False)
        try:
            names = first_contact.names()
        except StorageError as error:
            raise error.at_start() from None
        if all(name.startswith(LEASE_PREFIX) or name.endswith(PARTIAL_SUFFIX) for name in names):
            return None
        for name, place in ((GROUP_FILE, self), (BACKUP_FOLDER, self.backup)):
            if name in names and (record := place.own_record()):
                return record
        if "catalog" in names and self._has_catalog():
            raise CorruptRecordError(
                f"{self.url}/{GROUP_FILE}, the record of the run, is missing or corrupt.",
                "Run `findling discover` with the source and settings that made the store. It "
                "writes the record anew and keeps the rest.",
            )
        raise UsageError(
            f"{self.url} is not a findling store, and it is not empty.",
            "Give a findling store, or a new or empty folder.",
        )

    def own_record(self) -> RunRecord | None:
        """Return the record at the root if it is intact, without falling back on the backup."""
        data = self.files.read(GROUP_FILE) or b""
        with contextlib.suppress(DamagedError, ValueError, KeyError, TypeError):
            if json.loads(data)["attributes"]["findling"]["format"] > FORMAT_VERSION:
                raise UsageError(f"{self.url} was made by a newer findling.", "Upgrade findling.")
            return RunRecord.decode(data, self.url)
        return None

    def _has_catalog(self) -> bool:
        with contextlib.suppress(StorageError):
            for name in self.files.names("catalog"):
                if is_fingerprint(name):
                    return bool(self.find_manifest(StageProgress(name="catalog", fingerprint=name)))
        return False

    def record(self) -> RunRecord:
        record = self.find_record()
        if record is None:
            raise UsageError(
                f"There is no findling store at {self.url}.",
                "Check the path, or make one with `findling discover SOURCE STORE`.",
            )
        return record

    def write_record(self, record: RunRecord, *, only_progress: bool = False) -> None:
        """Write the record and its backup. A mere progress update skips the backup."""
        for place in (self,) if only_progress else (self, self.backup):
            place.files.write(GROUP_FILE, record.encode(), durable=not only_progress)

    def open_stage(self, stage: StageProgress) -> None:
        """Create the groups above a stage's units, so that Zarr can open them during the run."""
        if self.group_damage(stage):
            self.files.write(f"{stage.name}/{GROUP_FILE}", group_file({}))
        if self.files.read(f"{stage_folder(stage)}/{GROUP_FILE}") is None:
            self.files.write(f"{stage_folder(stage)}/{GROUP_FILE}", group_file({}))

    def group_damage(self, stage: StageProgress) -> list[DamagedError]:
        if self.files.read(f"{stage.name}/{GROUP_FILE}") == group_file({}):
            return []
        return [DamagedError(f"{stage.name}/{GROUP_FILE} is damaged.", stage_folder(stage))]

    def manifest(self, stage: StageProgress) -> Manifest:
        folder = stage_folder(stage)
        data = self.files.read(f"{folder}/{GROUP_FILE}")
        if data is None:
            raise DamagedError(f"{folder}/{GROUP_FILE} is missing.", folder)
        return Manifest.decode(data, folder)

    def find_manifest(self, stage: StageProgress) -> Manifest | None:
        """Return the manifest for these settings of a stage, or None if it cannot be read."""
        try:
            return self.manifest(stage)
        except DamagedError:
            return None

    def write_manifest(self, manifest: Manifest) -> None:
        key = f"{stage_folder(manifest.progress)}/{GROUP_FILE}"
        self.files.write(key, manifest.encode(), durable=True)

    def table(self, manifest: Manifest, round_name: str | None = None) -> Table:
        """Return one round of a finished stage; by default its result."""
        return Table(self.files, manifest.rounds[round_name or manifest.result])


class CorruptRecordError(FindlingError):
    """The store is findling's, but its source and settings can no longer be read."""


def stage_folder(stage: StageProgress) -> str:
    return f"{stage.name}/{stage.fingerprint}"
