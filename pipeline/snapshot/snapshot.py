"""Read-only access to a store. It needs no lease, so it also works during a run."""

import os
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from findling.pipeline.snapshot.file_statuses import unread_files
from findling.stages.decoding.images import decode
from findling.stages.ingest.reading import SourceImages
from findling.storage_schemas.errors import FindlingError, UsageError, unknown
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.records import Manifest, RunRecord, StageProgress
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, KEY, REASON, STATUS, Status
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table

READ_SECONDS = 60


class StoreChangedError(FindlingError):
    """A later run has replaced what a reader was reading."""

    @classmethod
    def at(cls, url: str) -> "StoreChangedError":
        return cls(
            f"{url} has changed since it was opened.", "Open it again, or repeat the command."
        )


@dataclass(frozen=True)
class _FilesOfRun(Files):
    """Raises `StoreChangedError` for a file that is missing because a later run replaced it."""

    stages: tuple[StageProgress, ...] = ()

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        data = super().read(key, start, end)
        for stage in self.stages if data is None else ():
            is_in_stage = stage.state == "complete" and key.startswith(f"{stage.name}/")
            if is_in_stage and not any(
                map(stage.has_same_content, Store.at(self.url).record().stages)
            ):
                raise StoreChangedError.at(self.url)
        return data


@dataclass(frozen=True)
class Snapshot:
    """A consistent view of one run. It raises `StoreChangedError` rather than mix two runs."""

    store: Store
    record: RunRecord
    _manifests: dict[str, Manifest] = field(default_factory=dict)
    corrected: Mapping[str, Table] = field(default_factory=dict)
    """By stage: tables that are read in place of its stored result. See corrections.py."""

    @classmethod
    def of(cls, location: Location) -> "Snapshot":
        store = Store.at(location)
        record = store.record()
        return cls(Store(_FilesOfRun(store.url, stages=tuple(record.stages))), record)

    def pin_results(self) -> None:
        """Fix which units hold the results, so that they can be read while a later run goes on."""
        if "categories" not in self.finished:  # report the first unfinished stage
            stages = (stage for stage in self.record.stages if not stage.kept)
            self.require(next(stage.name for stage in stages if stage.name not in self.finished))
        for name in ("catalog", self.record.image_stage, "objects", "categories"):
            self.manifest(name)

    @cached_property
    def finished(self) -> list[str]:
        return [stage.name for stage in self.record.stages if stage.state == "complete"]

    def require(self, name: str) -> None:
        if name not in self.finished:
            raise FindlingError(
                f"The run in {self.store.url} has not finished its {name} stage.",
                "See `findling status`; wait for the run, or carry on with `findling resume`.",
            )

    def manifest(self, name: str) -> Manifest:
        self.require(name)
        if name not in self._manifests:
            stage = next(stage for stage in self.record.stages if stage.name == name)
            manifest = self.store.manifest(stage)
            if not stage.has_same_content(manifest.progress):
                raise StoreChangedError.at(self.store.url)
            self._manifests[name] = manifest
        return self._manifests[name]

    def table(self, stage: str, round_name: str | None = None) -> Table:
        if round_name is None and stage in self.corrected:
            return self.corrected[stage]
        return self.store.table(self.manifest(stage), round_name)

    @property
    def next_category_id(self) -> int:
        """Release 0.1.0 kept it in the id registry alone."""
        ledgers = [self.table("categories", "ledger")] if "categories" in self.finished else []
        return max([self.record.next_category_id, *(int(t.total("next_id")) for t in ledgers)])

    @property
    def catalog(self) -> Table:
        return self.table("catalog")

    @property
    def images(self) -> Table:
        """Each image's status, size and hashes."""
        return self.table(self.record.image_stage, "images")

    def key(self, image_id: int) -> str:
        unit, row = divmod(image_id, self.catalog.span)
        return str(self.catalog[unit].read(KEY)[row])

    def find(self, key: str) -> int | None:
        """Return the id of a key, whether or not its image was read."""
        # macOS stores accents apart from their letters, and keyboards type them joined.
        for form in dict.fromkeys([key, *(unicodedata.normalize(f, key) for f in ("NFD", "NFC"))]):
            for index, keys in enumerate(self.catalog.stream(lambda unit: unit.read(KEY).tolist())):
                if form in keys:
                    return int(index * self.catalog.span + keys.index(form))
        return None

    def image_id(self, key: Location) -> int:
        """Return the id of an image that was read, or say why there is none."""
        image_id = self.find(key := os.fspath(key))
        if image_id is None:
            raise self.not_listed(key, "image")
        block, row = divmod(image_id, BLOCK_IMAGES)
        if self.images[block].read(STATUS)[row] != Status.OK:
            raise UsageError(f"{key} was not read: {self.images[block].read(REASON)[row]}.")
        return image_id

    def not_listed(self, key: str, what: str) -> UsageError:
        for file in unread_files(self.table("catalog", "unread")):
            if file.key == key:
                return UsageError(f"{key} was not read: {file.reason}.")
        return unknown(what, key, self.catalog[0].read(KEY).tolist())

    def source(self, timed: bool = True) -> SourceImages:
        limit = self.record.settings["catalog"]["max_pixels"]
        seconds = READ_SECONDS if timed else threading.TIMEOUT_MAX
        return SourceImages(self.record.base, self.catalog, self.images, limit, seconds, False)

    def picture(self, image_id: int, at_least: int | None = None) -> Image.Image:
        (data,) = self.source_files([image_id])
        return decode(data, at_least=at_least, max_pixels=self.source().max_pixels).image

    def source_files(self, ids: Sequence[int], timed: bool = True) -> Iterator[bytes]:
        """Read images from the source, refusing one that has changed since the run read it."""
        for data in self.source(timed).files(np.array(ids)):
            if isinstance(data, FindlingError):
                raise data
            yield data
