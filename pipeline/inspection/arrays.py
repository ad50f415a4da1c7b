"""Every stage's arrays: meaning, shape, size and statistics, from the store's own metadata."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from findling.pipeline.runner.stored_units import StoredUnits
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import DamagedError, UsageError, unknown
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.records import GROUP_FILE, StageProgress, State, UnitMetadata
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.units import Unit

SAMPLED_UNITS = 4
"""Statistics come from this many units, evenly spread, so that inspecting is quick at any size."""


@dataclass(frozen=True)
class ArraySummary:
    name: str
    meaning: str
    dtype: str
    dims: list[str]
    shape: list[int]
    """The shape of all the round's units, concatenated."""
    bytes: int
    statistics: dict[str, float | str]
    sampled_units: int


@dataclass(frozen=True)
class RoundSummary:
    name: str
    units: int
    first_unit: str
    """A Zarr group, relative to the store."""
    totals: dict[str, float]
    arrays: list[ArraySummary]


@dataclass(frozen=True)
class StageSummary:
    name: str
    state: State
    settings: dict[str, object]
    rounds: list[RoundSummary]
    """For an unfinished stage, whatever it has stored so far."""
    summary: str
    """What the stage chose, if anything."""


def inspect(store: Location, target: str | None = None) -> list[StageSummary]:
    """Describe every stage, or only `target`, which is STAGE or STAGE/ARRAY."""
    snapshot = Snapshot.of(store)
    stage_name, _, array_name = (target or "").partition("/")
    stages = [stage for stage in snapshot.record.stages if stage_name in ("", stage.name)]
    if not stages:
        raise unknown("stage", stage_name, [stage.name for stage in snapshot.record.stages])
    summaries = []
    for stage in stages:
        rounds = _rounds(snapshot, stage)
        names = list(dict.fromkeys(name for units in rounds.values() for name in units[0].shapes))
        if array_name and not names:
            raise UsageError(f"{stage.name} has stored nothing yet.", "See `findling status`.")
        if array_name and array_name not in names:
            raise unknown("array", array_name, names)
        described = [
            _describe_round(snapshot, stage, name, units, array_name)
            for name, units in rounds.items()
            if not array_name or array_name in units[0].shapes
        ]
        settings = snapshot.record.settings[stage.name]
        summaries.append(StageSummary(stage.name, stage.state, settings, described, stage.summary))
    return summaries


def _rounds(snapshot: Snapshot, stage: StageProgress) -> dict[str, list[UnitMetadata]]:
    if stage.state == "complete":
        rounds = snapshot.manifest(stage.name).rounds
        return {name: done.units for name, done in rounds.items() if done.units}
    stored = defaultdict(list)
    if stage.state != "pending":
        for unit in StoredUnits(snapshot.store.files, stage_folder(stage)).finished():
            stored[unit.path.rpartition("/")[2].partition("-")[0]].append(unit)
    return stored


def _describe_round(
    snapshot: Snapshot, stage: StageProgress, name: str, units: list[UnitMetadata], only: str
) -> RoundSummary:
    totals: dict[str, float] = defaultdict(float)
    for unit in units:
        for stat, value in unit.stats.items():
            totals[stat] += value
    arrays = []
    for array in [only] if only else units[0].shapes:
        try:
            arrays.append(_describe_array(snapshot, array, units))
        except DamagedError:
            # A running stage deletes its checkpoints and scratch, marker first.
            markers = (snapshot.store.files.read(f"{u.path}/{GROUP_FILE}") for u in units)
            if stage.state == "complete" or all(markers):
                raise
    return RoundSummary(name, len(units), units[0].path, dict(totals), arrays)


def _describe_array(snapshot: Snapshot, name: str, units: list[UnitMetadata]) -> ArraySummary:
    files = snapshot.store.files
    sample = units[:: -(-len(units) // SAMPLED_UNITS)]
    spec = Unit(files, sample[0]).stored_spec(name)
    values = np.concatenate([Unit(files, unit).read(spec).ravel() for unit in sample])
    shapes = np.array([unit.shapes[name] for unit in units])
    return ArraySummary(
        name=name,
        meaning=spec.meaning,
        dtype=spec.dtype,
        dims=list(spec.dims),
        shape=[int(shapes[:, 0].sum()), *shapes[:, 1:].max(axis=0).tolist()],
        bytes=sum(unit.sizes[name] for unit in units),
        statistics=_statistics(values),
        sampled_units=len(sample),
    )


def _statistics(values: Array) -> dict[str, float | str]:
    if not len(values):
        return {}
    if values.dtype.kind not in "biuf":
        counts = Counter(values.tolist())
        return {"distinct": len(counts), "commonest": counts.most_common(1)[0][0]}
    mean = float(values.mean(dtype=np.float64))
    return {"min": float(values.min()), "mean": mean, "max": float(values.max())}
