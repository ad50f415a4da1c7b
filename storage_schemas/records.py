"""The store's metadata records. Each is saved, with a checksum, as a Zarr group's attributes."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.fingerprint import fingerprint

FORMAT_VERSION = 1
GROUP_FILE = "zarr.json"

Stats = Mapping[str, float]
State = Literal["pending", "running", "complete", "interrupted", "failed"]


def group_file(attributes: Mapping[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


class Record(BaseModel):
    def encode(self) -> bytes:
        fields = self.model_dump(mode="json")
        return group_file({"findling": fields, "checksum": fingerprint(fields)})

    @classmethod
    def decode(cls, data: bytes, group: str) -> Self:
        try:
            attributes = json.loads(data)["attributes"]
            fields = attributes["findling"]
            if attributes["checksum"] == fingerprint(fields):
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{group}/{GROUP_FILE} is corrupt.", group)


class UnitMetadata(Record):
    """Describes a finished unit. It is written after the arrays, so it marks the unit as done."""

    path: str
    """STAGE/FINGERPRINT/ROUND-INDEX-INPUTS-CONTENT, where the last two are hashes."""
    shapes: dict[str, tuple[int, ...]]
    sizes: dict[str, int]
    """Stored bytes of each array."""
    seconds: float
    stats: dict[str, float]
    provisional: bool
    """Whether part of it failed with a transient error, so that the next run computes it again."""

    @property
    def digest(self) -> str:
        return self.path.rpartition("-")[2]

    @property
    def index(self) -> int:
        return int(self.path.rsplit("-", 3)[1])


class RoundRecord(BaseModel):
    span: int
    """Image ids per unit, or 0 if the units are not ranges of images."""
    units: list[UnitMetadata]

    @property
    def digest(self) -> str:
        return fingerprint([unit.digest for unit in self.units])


class StageProgress(BaseModel):
    name: str
    state: State = "pending"
    fingerprint: str = ""
    units_done: int = 0
    units_total: int = 0
    """Counts only the rounds begun so far, since a round's size can depend on earlier results."""
    rounds: int = 0
    core_seconds: float = 0.0
    started: datetime | None = None
    ended: datetime | None = None
    seconds_left: float | None = None
    """Of the round that is running, at its pace so far."""
    kept: bool = False
    """Whether a frozen run left the stage as it was, although its inputs have changed.

    A kept stage that is "pending" was damaged, and is redone by the next run that is not frozen.
    """
    summary: str = ""
    """A few words on what the stage chose, if it chose anything."""
    digest: str = ""
    """A hash of the finished stage's content. Readers use it to notice a later run."""

    def has_same_content(self, other: "StageProgress") -> bool:
        fields = {"name", "fingerprint", "state", "digest"}
        return self.model_dump(include=fields) == other.model_dump(include=fields)


class Manifest(Record):
    """The record of a finished stage. Later stages and readers use only the units that it lists."""

    settings: dict[str, Any]
    inputs: dict[str, str] | None
    """The digest of each input. None once a unit of this stage has been found damaged."""
    rounds: dict[str, RoundRecord]
    result: str = ""
    """The round that later stages read, unless they name another."""
    progress: StageProgress
    backed_up: tuple[str, ...] = ()
    """The rounds that have a second copy."""

    @model_validator(mode="after")
    def _from_first_release(self) -> Self:
        """Release 0.1.0 did not name the result, which was always the last round."""
        self.result = self.result or next(reversed(self.rounds))
        return self

    @property
    def digest(self) -> str:
        return fingerprint({name: done.digest for name, done in self.rounds.items()})

    @property
    def units(self) -> list[UnitMetadata]:
        return [unit for done in self.rounds.values() for unit in done.units]


class Failure(BaseModel):
    stage: str
    unit: str
    cause: str
    remedy: str
    damaged: bool = False
    """Whether `unit` is a stored group that the next run must discard and redo."""

    @classmethod
    def of_damage(cls, error: DamagedError) -> Self:
        stage, remedy = error.unit.partition("/")[0], "Run `findling resume`, which redoes it."
        return cls(stage=stage, unit=error.unit, cause=error.cause, remedy=remedy, damaged=True)


class ImageCounts(BaseModel):
    """Counts of files. A listed file is in one of the others only once it has been read."""

    listed: int = 0
    ok: int = 0
    skipped: int = 0
    failed: int = 0

    @property
    def unread(self) -> int:
        return self.listed - self.ok - self.skipped - self.failed

    def add(self, stats: Stats) -> None:
        for name, count in self:
            setattr(self, name, count + int(stats.get(name, 0)))

    def __str__(self) -> str:
        counts = f"{self.listed} files: {self.ok} ok, {self.skipped} skipped, {self.failed} failed"
        return f"{counts}, {self.unread} not yet read" if self.unread else counts


class RunRecord(Record):
    """The record at the root of a store: the run's source, settings and progress."""

    format: int = FORMAT_VERSION
    source: str
    base: str
    """The folder or prefix that keys are relative to."""
    method: str
    label_score: float
    """The minimum score of the objects that are exported and shown by default."""
    settings: dict[str, dict[str, Any]]
    versions: dict[str, str]
    state: State
    images: ImageCounts
    stages: list[StageProgress]
    image_stage: str = ""
    """The stage that reads the images, and stores `IMAGE_ARRAYS`."""
    failures: list[Failure] = []
    frozen: bool = False
    """Whether the run uses the stored models, and learns nothing."""
    like: str = ""
    """If those are another store's: a hash of them, or "copying" until they are all here."""
    learnt_with: dict[str, str] = {}
    """A hash of each stage's settings when the models were learnt. Empty until they are."""
    next_category_id: int = 0
    """The lowest id that a new category may get. It holds even if the id registry is lost."""
    redone: dict[str, int] = {}
    """How often each stage's stored units were disowned, so that they are computed again."""

    @model_validator(mode="after")
    def _from_first_release(self) -> Self:
        """Release 0.1.0 did not name the stage that reads images, which was always the second."""
        if "image_stage" not in self.model_fields_set:
            self.image_stage = self.stages[1].name
        return self

    def redo(self, stages: Iterable[str]) -> None:
        self.redone |= {name: self.redone.get(name, 0) + 1 for name in stages}

    @property
    def is_whole(self) -> bool:
        """Whether every stage that this run needs has finished."""
        return all(stage.state == "complete" or stage.kept for stage in self.stages)
