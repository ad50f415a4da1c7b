"""Checks every file of a store."""

import contextlib
from dataclasses import dataclass

from findling.pipeline.progress import log
from findling.pipeline.runner.stored_units import StoredUnits
from findling.storage_schemas import backup, records
from findling.storage_schemas.errors import DamagedError, DiskFullError, ReadOnlyError
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.store import BACKUP_FOLDER, Store, stage_folder
from findling.storage_schemas.units import damage_among


@dataclass(frozen=True)
class VerifyResult:
    units: int
    damaged: list[records.Failure]


def verify(store: Location) -> VerifyResult:
    """Read every current unit back. Damage is recorded, and the next `resume` mends it.

    A store that cannot be written is checked all the same, but nothing is recorded in it.
    """
    opened = Store.at(store)
    opened.record()  # never put a lease into a folder that is not a store
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(lease.hold(opened.files, "verify"))
        except (ReadOnlyError, DiskFullError):
            lease.refuse_if_held(opened.files)
            held = None
        record = opened.record()
        checked = _check(opened, record)
        updated = _with_damage(record, checked.damaged)
        if held and updated != record:
            held.check()
            opened.write_record(updated)
        elif checked.damaged and not held:
            log.warning("The store cannot be written, so verify it again before you resume.")
    return checked


def _check(store: Store, record: records.RunRecord) -> VerifyResult:
    copies = {"": store, f"{BACKUP_FOLDER}/": store.backup}
    damaged = [
        records.Failure.of_damage(
            DamagedError(f"{prefix}{records.GROUP_FILE} is missing or corrupt.", records.GROUP_FILE)
        )
        for prefix, copy in copies.items()
        if copy.own_record() is None and copy.files.names()
    ]
    units = 0
    for stage in record.stages:
        units_of_stage, problems = _units_to_check(store, stage)
        problems += damage_among(store.files, units_of_stage)
        if stage.state == "complete":
            problems += backup.damage(store, stage)
        log.info("%s: %d unit(s) read, %d damaged", stage.name, len(units_of_stage), len(problems))
        units += len(units_of_stage)
        damaged += map(records.Failure.of_damage, problems)
    return VerifyResult(units, damaged)


def _units_to_check(
    store: Store, stage: records.StageProgress
) -> tuple[list[records.UnitMetadata], list[DamagedError]]:
    folder, problems = stage_folder(stage), []
    if stage.state == "complete":
        problems += store.group_damage(stage)
        try:
            return store.manifest(stage).units, problems
        except DamagedError as error:
            problems.append(error)
    # An unfinished stage may reuse the units of its last manifest, and any that has a marker.
    last = store.find_manifest(stage)
    named = last.units if last and last.inputs is not None else []
    units = [*named, *StoredUnits(store.files, folder).finished()]
    return list({unit.path: unit for unit in units}.values()), problems


def _with_damage(record: records.RunRecord, damaged: list[records.Failure]) -> records.RunRecord:
    failures = [failure for failure in record.failures if not failure.damaged] + damaged
    state = "failed" if failures else "complete" if record.is_whole else "interrupted"
    return record.model_copy(update={"failures": failures, "state": state})
