"""What a store knew of its files before this run."""

from dataclasses import dataclass

from findling.storage_schemas.records import RunRecord
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table


@dataclass(frozen=True)
class LastRun:
    store: Store
    record: RunRecord | None = None
    catalog: Table | None = None

    def images(self) -> Table | None:
        """Return `IMAGE_ARRAYS`, until this run replaces them."""
        stages = self.record.stages[1:2] if self.record else []
        manifest = self.store.find_manifest(stages[0]) if stages else None
        is_there = manifest and "images" in manifest.rounds
        return self.store.table(manifest, "images") if manifest and is_there else None
