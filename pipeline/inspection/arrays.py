"""Every stage's arrays: meaning, shape, size and statistics, from the store's own metadata."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from findling.pipeline.runner.stored_units import StoredUnits
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import DamagedError, UsageError, unknown
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.records import RoundRecord, StageProgress, State
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.tables import Table, joined_shape
from findling.storage_schemas.units import read_marker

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
        names = [name for table in rounds.values() for name in table[0].metadata.shapes]
        if array_name and not names:
            raise UsageError(f"{stage.name} has stored nothing yet.", "See `findling status`.")
        if array_name and array_name not in names:
            raise unknown("array", array_name, dict.fromkeys(names))
        described = [
            _describe_round(stage, name, table, array_name)
            for name, table in rounds.items()
            if array_name in ("", *table[0].metadata.shapes)
        ]
        settings = snapshot.record.settings[stage.name]
        summaries.append(StageSummary(stage.name, stage.state, settings, described, stage.summary))
    return summaries


def _rounds(snapshot: Snapshot, stage: StageProgress) -> dict[str, Table]:
    rounds: dict[str, RoundRecord] = defaultdict(lambda: RoundRecord(span=0, units=[]))
    if stage.state == "complete":
        rounds = snapshot.manifest(stage.name).rounds
    elif stage.state != "pending":
        for unit in StoredUnits(snapshot.store.files, stage_folder(stage)).finished():
            rounds[unit.path.rpartition("/")[2].partition("-")[0]].units.append(unit)
    return {name: Table(snapshot.store.files, done) for name, done in rounds.items() if done.units}


def _describe_round(stage: StageProgress, name: str, table: Table, only: str) -> RoundSummary:
    units, arrays = table.record.units, []
    for array in [only] if only else units[0].shapes:
        try:
            arrays.append(_describe_array(table, array))
        except DamagedError as error:
            # A running stage deletes its checkpoints and scratch, marker first.
            if stage.state == "complete" or read_marker(table.files, error.unit):
                raise
    stats = dict.fromkeys(stat for unit in units for stat in unit.stats)
    totals = {stat: table.total(stat) for stat in stats}
    return RoundSummary(name, len(units), units[0].path, totals, arrays)


def _describe_array(table: Table, name: str) -> ArraySummary:
    sample = list(table)[:: -(-len(table) // SAMPLED_UNITS)]
    spec = sample[0].stored_spec(name)
    return ArraySummary(
        name=name,
        meaning=spec.meaning,
        dtype=spec.dtype,
        dims=list(spec.dims),
        shape=list(joined_shape(table.shapes(name))),
        bytes=sum(unit.sizes[name] for unit in table.record.units),
        statistics=_statistics(np.concatenate([unit.view(spec).ravel() for unit in sample])),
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
