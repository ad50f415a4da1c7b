"""Ordinary Zarr arrays, a group for each stage, which any reader of Zarr v3 opens."""

import math
import warnings
from typing import Any

import zarr
from zarr.storage import MemoryStore

from findling.pipeline.exports.folder import open_folder
from findling.pipeline.results.datasets import run_attributes, stage_dataset
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.records import GROUP_FILE

CHUNK_BYTES = 8 << 20


def write(store: Location, stage: str | None, out: str) -> int:
    """Write one stage and return its number of arrays, or the results and that of objects."""
    snapshot = Snapshot.of(store)
    if stage:
        groups = {stage.strip("/").partition("/")[0]: stage_dataset(snapshot, stage)}
    else:
        snapshot.pin_results()
        groups = {name: stage_dataset(snapshot, name) for name in ("objects", "categories")}
        images = stage_dataset(snapshot, snapshot.record.image_stage)
        groups["images"] = images[["status", "reason", "geometry"]]
    written: dict[str, Any] = {}
    root = zarr.create_group(MemoryStore(written), attributes=run_attributes(snapshot))
    with open_folder(out, "zarr") as folder:
        for name, dataset in groups.items():
            coordinates = " ".join(map(str, dataset.coords))  # as xarray marks them
            group = root.create_group(name, attributes={"coordinates": coordinates})
            for array_name, variable in dataset.variables.items():
                length, *row_shape = (max(size, 1) for size in variable.shape)
                step = max(CHUNK_BYTES // (math.prod(row_shape) * variable.dtype.itemsize), 1)
                array = group.create_array(
                    str(array_name),
                    shape=variable.shape,
                    dtype=variable.dtype,
                    chunks=(min(step, length), *row_shape),
                    dimension_names=list(map(str, variable.dims)),
                    attributes=variable.attrs,
                )
                for start in range(0, length if variable.size else 0, step):
                    array[start : start + step] = variable[start : start + step].values
                    for key in [key for key in written if not key.endswith(GROUP_FILE)]:
                        folder.write(key, written.pop(key).to_bytes())
        with warnings.catch_warnings(action="ignore"):  # that not every reader makes use of it
            zarr.consolidate_metadata(root.store)
        for key, metadata in written.items():
            folder.write(key, metadata.to_bytes())
    return len(dataset.variables) if stage else groups["objects"].sizes["object"]
