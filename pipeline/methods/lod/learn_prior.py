"""Makes a foreground prior from any collection, with no labels and no earlier prior."""

import tempfile
from collections.abc import Mapping

from findling.pipeline.config import flatten
from findling.pipeline.operations.discover import discover
from findling.pipeline.output.files import open_output
from findling.pipeline.progress import Observer
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.prior import Prior
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas.backbone import BACKBONE
from findling.storage_schemas.schemas.lod import FOREGROUND_MODEL


def learn_prior(
    source: Location,
    out: Location,
    *,
    settings: Mapping[str, object] | None = None,
    workers: int | None = None,
    observer: Observer | None = None,
) -> None:
    """Write a file for the setting `foreground.prior`."""
    values = flatten(settings or {}) | {"foreground.prior": "none", "features.head": "none"}
    with open_output(out, '{"backbone":') as file, tempfile.TemporaryDirectory() as store:
        done = discover(
            source, store, settings=values, until="foreground", workers=workers, observer=observer
        )
        snapshot = Snapshot.of(store)
        prior = Prior(
            backbone=snapshot.table("features", "backbone").read(BACKBONE)[0],
            images=done.images.ok,
            coefficients=snapshot.table("foreground").read(FOREGROUND_MODEL).round(5).tolist(),
        )
        file.write(prior.model_dump_json() + "\n")
