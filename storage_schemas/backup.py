"""Keeps a second copy of the units that cannot be recomputed: category ids and frozen models.

The backup has the store's own layout, in the group `BACKUP_FOLDER`. It holds the run's record and,
for each stage that asks for it, the current manifest and the units of some rounds.
"""

from collections.abc import Collection, Iterator
from itertools import compress

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.records import GROUP_FILE, Manifest, StageProgress, UnitMetadata
from findling.storage_schemas.store import BACKUP_FOLDER, Store, stage_folder
from findling.storage_schemas.units import Unit, copy_unit, damage_among, is_unit_name, remove_unit


def _units(manifest: Manifest) -> list[UnitMetadata]:
    return [unit for name in manifest.backed_up for unit in manifest.rounds[name].units]


def _copy_where_damaged(
    origin: Store, target: Store, units: Collection[UnitMetadata]
) -> list[UnitMetadata]:
    """Copy the units that are damaged in `target`. Return those damaged in `origin` too."""

    def fails_to_copy(unit: UnitMetadata) -> bool:
        if Unit(target.files, unit).damage():
            if Unit(origin.files, unit).damage():
                return True
            copy_unit(Unit(origin.files, unit), target.files)
        return False

    return list(compress(units, concurrently(fails_to_copy, units)))


def back_up(store: Store, manifest: Manifest, rounds: Collection[str]) -> None:
    """Update the backup of a finished stage. A damaged unit never replaces an intact one."""
    backup, stage = store.backup, manifest.progress
    names = tuple(name for name in manifest.rounds if name in rounds)
    manifest = manifest.model_copy(update={"backed_up": names})
    if not names or backup.find_manifest(stage) == manifest:
        return
    units, folder = _units(manifest), stage_folder(stage)
    if _copy_where_damaged(store, backup, units):
        return
    backup.open_stage(stage)
    backup.write_manifest(manifest)
    for name in set(backup.files.names(stage.name)) - {stage.fingerprint, GROUP_FILE}:
        backup.files.remove_folder(f"{stage.name}/{name}")
    stored = {f"{folder}/{name}" for name in backup.files.names(folder) if is_unit_name(name)}
    for path in stored - {unit.path for unit in units}:
        remove_unit(backup.files, path)


def restore(store: Store, stage: StageProgress) -> set[str]:
    """Repair a stage and its backup from each other. Return the paths of the intact units."""
    copy = store.backup.find_manifest(stage)
    if copy is None:
        return set()
    units = _units(copy)
    lost = _copy_where_damaged(store.backup, store, units)
    _copy_where_damaged(store, store.backup, units)
    store.backup.open_stage(stage)
    if store.find_manifest(stage) is None:
        # The units that have no copy may have gone with the manifest, so the stage must run again.
        is_complete = not lost and len(units) == len(copy.units)
        store.open_stage(stage)
        store.write_manifest(copy if is_complete else copy.model_copy(update={"inputs": None}))
    return {unit.path for unit in units if unit not in lost}


def damage(store: Store, stage: StageProgress) -> Iterator[DamagedError]:
    """Yield an error for each damaged part of a finished stage's backup, if it has one."""
    backup, errors = store.backup, []
    if stage.fingerprint in backup.files.names(stage.name):
        errors = backup.group_damage(stage)
        try:
            units = _units(backup.manifest(stage))
            errors += damage_among(backup.files, units)
        except DamagedError as error:
            errors.append(error)
    for each in errors:
        yield DamagedError(f"{BACKUP_FOLDER}/{each.cause}", stage_folder(stage))
