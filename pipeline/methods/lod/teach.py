"""The `teach` function."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from findling.pipeline.config import configure, recorded_settings
from findling.pipeline.methods.lod.user_labels import with_files
from findling.pipeline.operations.discover import choose_placement
from findling.pipeline.options import ClusterOptions, takes_options
from findling.pipeline.progress import LogObserver
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.teaching.labels import KeepLabels, Labels
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io.locations import Location, absolute, local_path
from findling.storage_schemas.store import Store
from findling.storage_schemas.units import TaskOutput, Unit


@takes_options
def teach(
    store: Location,
    labels: Location | Sequence[Location] = (),
    *,
    partial: bool = False,
    forget: bool = False,
    **options: Unpack[ClusterOptions],
) -> None:
    snapshot = Snapshot.of(store)
    output = with_files(snapshot, Labels(), [Path(labels)], partial).to_output()
    record = snapshot.record
    launch(
        record.source,
        Store.at(store),
        configure(record.method, recorded_settings(record)),
        choose_placement(options),
        options["observer"] or LogObserver(),
        command="teach",
        until="calibration",
        given={"labels": lambda _: output},
    )
