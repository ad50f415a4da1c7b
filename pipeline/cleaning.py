"""Frees the space of what a store no longer uses."""

from collections.abc import Iterator
from dataclasses import dataclass

from findling.storage_schemas import lease
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.fingerprint import is_fingerprint
from findling.storage_schemas.locations import Location
from findling.storage_schemas.records import (
    GROUP_FILE,
    RunRecord,
)
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.units import is_unit_name, remove_unit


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
