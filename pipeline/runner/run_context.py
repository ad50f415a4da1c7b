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
        for stage in self.record.stages if self.record else ():
            if self.record and stage.name == self.record.image_stage:
                manifest = self.store.find_manifest(stage)
                return self.store.table(manifest, "images") if manifest else None
        return None
