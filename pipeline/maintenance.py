"""Checks every file of a store."""

import logging
from dataclasses import dataclass

from findling.pipeline.runner.stored_units import StoredUnits
from findling.storage_schemas import lease
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.locations import Location
from findling.storage_schemas.records import (
    GROUP_FILE,
    Failure,
    Receipt,
    RunRecord,
    StageProgress,
    group_file,
)
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.units import Unit

log = logging.getLogger("findling")


@dataclass(frozen=True)
class Verification:
    units: int
    damaged: list[Failure]


def verify(store: Location) -> Verification:
    """Read every current unit back. Damage is recorded, and the next `resume` redoes it."""
    opened = Store.at(store)
    opened.record()  # never put a lease into a folder that is not a store
    with lease.hold(opened.files, "verify") as held:
        record = opened.record()
        units, damaged = 0, list[Failure]()
        for stage in record.stages:
            receipts, problems = _receipts(opened, stage)
            problems += filter(
                None, concurrently(_problem, (Unit(opened.files, r) for r in receipts))
            )
            log.info("%s: %d unit(s) read, %d damaged", stage.name, len(receipts), len(problems))
            units += len(receipts)
            damaged += map(Failure.of_damage, problems)
        updated = _with_damage(record, damaged)
        if updated != record:
            held.check()
            opened.write_record(updated)
    return Verification(units, damaged)


def _receipts(store: Store, stage: StageProgress) -> tuple[list[Receipt], list[DamagedError]]:
    folder, problems = stage_folder(stage), []
    if stage.state == "complete":
        if store.files.read(f"{stage.name}/{GROUP_FILE}") != group_file({}):
            problems.append(DamagedError(f"{stage.name}/{GROUP_FILE} is damaged.", folder))
        try:
            return store.manifest(stage).units, problems
        except DamagedError as error:
            problems.append(error)
    # An unfinished stage may yet take up its last manifest, or any unit with a marker.
    last = store.find_manifest(stage)
    named = last.units if last and last.inputs is not None else []
    units = [*named, *StoredUnits(store.files, folder).finished()]
    return list({unit.path: unit for unit in units}.values()), problems


def _problem(unit: Unit) -> DamagedError | None:
    try:
        unit.check()
    except DamagedError as error:
        return error
    return None


def _with_damage(record: RunRecord, damaged: list[Failure]) -> RunRecord:
    failures = [failure for failure in record.failures if not failure.damaged] + damaged
    is_whole = all(stage.state == "complete" for stage in record.stages)
    state = "failed" if failures else "complete" if is_whole else "interrupted"
    return record.model_copy(update={"failures": failures, "state": state})
