"""Checking a store, and freeing its space. Both hold the lease."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from findling.pipeline.runner.stored_units import StoredUnits
from findling.storage_schemas import lease
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.fingerprint import is_fingerprint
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
from findling.storage_schemas.units import Unit, is_unit_name, remove_unit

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


@dataclass(frozen=True)
class Cleaning:
    units: int
    bytes: int


def clean(store: Location, *, dry_run: bool = False) -> Cleaning:
    """Delete what finished stages have superseded.

    Whatever an unfinished stage has stored stays, since it may yet be used. So do files that
    findling did not write.
    """
    opened = Store.at(store)
    opened.record()
    files = opened.files
    with lease.hold(files, "clean") as held:
        superseded = list(_superseded(opened, opened.record()))
        units = [unit for _, _, paths in superseded for unit in paths]
        size = sum(concurrently(lambda unit: sum(files.sizes(unit).values()), units))

        def remove(unit: str) -> None:
            held.check()
            remove_unit(files, unit)

        for folder, is_current, paths in [] if dry_run else superseded:
            if not is_current:
                held.check()
                files.remove(f"{folder}/{GROUP_FILE}")  # first: it must never name a missing unit
            concurrently(remove, paths)
            if not is_current and not files.names(folder):
                files.remove_folder(folder)
    return Cleaning(len(units), size)


def _superseded(store: Store, record: RunRecord) -> Iterator[tuple[str, bool, list[str]]]:
    """Yield each stage folder to tidy, whether it is in use, and its superseded units."""
    files = store.files
    finished = [stage for stage in record.stages if stage.state == "complete"]
    current = {stage_folder(s): {unit.path for unit in store.manifest(s).units} for s in finished}
    stages = {stage.name for stage in finished}
    if len(finished) == len(record.stages):  # then another method's stages are superseded too
        from findling.pipeline.recipes import RECIPES

        stages |= {s.name for recipe in RECIPES.values() for s in recipe.load()}
    for stage in sorted(stages):
        for folder in (f"{stage}/{name}" for name in files.names(stage) if is_fingerprint(name)):
            paths = {f"{folder}/{name}" for name in files.names(folder) if is_unit_name(name)}
            yield folder, folder in current, sorted(paths - current.get(folder, set()))
