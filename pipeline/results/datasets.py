"""Each stage's arrays as one lazy xarray Dataset, with a Dask chunk for each unit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from findling.pipeline.registry import load_method
from findling.pipeline.results.graph import OBJECT_NODE, OBJECT_RANK, has_ranks, object_ranks
from findling.pipeline.snapshot.objects import FoundObject, object_id
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import UsageError, unknown
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas.common import CATEGORY, GEOMETRY, KEY, MASKS_OF_BOXES, SCORE
from findling.storage_schemas.schemas.encodings import Mask, l2_normalise, unpack_masks
from findling.storage_schemas.schemas.spec import Array, ArraySpec, offsets
from findling.storage_schemas.tables import Table, joined_shape

OBJECT_ID = ArraySpec("object_id", "int64", ("object",), "As in exports, and `Results.objects`.")

ImageDims = dict[str, tuple[Table, ArraySpec]]
"""For each dimension whose rows belong to images, one of the arrays along it."""


class FindlingBackend(xr.backends.BackendEntrypoint):
    """`group` is STAGE or STAGE/ROUND. `image` selects one image by its key, and decodes it."""

    description = "Open the arrays of a findling store"
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: Any = None,
        group: str = "objects",
        image: Location | None = None,
    ) -> xr.Dataset:
        dataset = stage_dataset(Snapshot.of(filename_or_obj), group, image)
        return dataset.drop_vars(drop_variables or (), errors="ignore")

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, drop_variables: Any = None
    ) -> dict[str, xr.Dataset]:
        snapshot = Snapshot.of(filename_or_obj)
        groups = {"/": xr.Dataset(attrs=run_attributes(snapshot))}
        for stage in snapshot.finished:
            dataset = stage_dataset(snapshot, stage)
            groups[f"/{stage}"] = dataset.drop_vars(drop_variables or (), errors="ignore")
        return groups

    def open_datatree(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xr.DataTree:
        groups = self.open_groups_as_dict(filename_or_obj, drop_variables=drop_variables)
        return xr.DataTree.from_dict(groups)


class _Parts(xr.backends.BackendArray):
    """An array whose rows come in parts. Indexing reads only the parts that it touches."""

    def __init__(self, read: Callable[[int], Array], shapes: Array, dtype: np.dtype[Any]) -> None:
        self.read, self.starts = read, offsets(shapes[:, 0])
        self.shape, self.dtype = joined_shape(shapes), dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self._select)

    def _select(self, key: tuple[Any, ...]) -> Array:
        rows = range(self.shape[0])[key[0]]
        if isinstance(rows, int):
            return self._select((slice(rows, rows + 1),))[0, *key[1:], ...]
        values = np.zeros((max(rows.stop - rows.start, 0), *self.shape[1:]), self.dtype)
        bounds = self.starts.clip(rows.start, rows.start + len(values))
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            start, stop = bounds[index : index + 2]
            part = self.read(index)[start - self.starts[index] : stop - self.starts[index]]
            # A part that is narrower than the others is padded with zeros.
            values[start - rows.start : stop - rows.start, *map(slice, part.shape[1:])] = part
        return values[:: rows.step, *key[1:]]


def _lazy(spec: ArraySpec, read: Callable[[int], Array], shapes: Array) -> xr.Variable:
    """Return a variable whose parts have these shapes, and are read by their index."""
    data = indexing.LazilyIndexedArray(_Parts(read, shapes, spec.numpy_dtype))
    chunks = tuple(filter(None, shapes[:, 0].tolist())) or (0,)
    encoding = {"preferred_chunks": {spec.dims[0]: chunks}}
    return xr.Variable(spec.dims, data, {"meaning": spec.meaning}, encoding)


def run_attributes(snapshot: Snapshot) -> dict[str, Any]:
    return snapshot.record.model_dump(include={"source", "method", "label_score", "state"})


def stage_dataset(snapshot: Snapshot, group: str, key: Location | None = None) -> xr.Dataset:
    """Return a finished stage's arrays, for every image or for the one with this key."""
    stage, _, round_name = group.strip("/").partition("/")
    variables: dict[str, xr.Variable] = {}
    sizes: dict[str, int] = {}
    by_image: ImageDims = {}
    for table in _rounds(snapshot, stage, round_name):
        names = [name for name in table[0].metadata.shapes if name not in variables]
        for spec in concurrently(table.spec, names):
            shapes = table.shapes(spec.name)
            dims = tuple(  # xarray allows a dimension only one length
                dim if sizes.setdefault(dim, size) == size else f"{spec.name}_{dim}"
                for dim, size in zip(spec.dims, joined_shape(shapes), strict=True)
            )
            variables[spec.name] = _lazy(
                replace(spec, dims=dims), partial(_read, table, spec), shapes
            )
            if table.span and dims == spec.dims and (spec.counts or dims[0] == "image"):
                by_image.setdefault(dims[0], (table, spec))
    if "object" not in by_image and CATEGORY.name in variables:
        by_image["object"] = snapshot.table("objects"), SCORE
    coords = _coordinates(snapshot, by_image)
    if stage == "objects" and has_ranks(snapshot):
        for spec in (OBJECT_NODE, OBJECT_RANK):
            read = partial(object_ranks, snapshot, spec)
            variables[spec.name] = _lazy(spec, read, snapshot.table(stage).shapes(SCORE.name))
    dataset = xr.Dataset(coords | variables, attrs={"stage": stage}).set_coords(coords)
    return dataset if key is None else _one_image(snapshot, dataset, by_image, key)


def _rounds(snapshot: Snapshot, stage: str, only: str) -> list[Table]:
    """Return the result first, and then the latest rounds, since the first of a name is taken."""
    if stage not in (stages := [each.name for each in snapshot.record.stages]):
        raise unknown("stage", stage, stages)
    manifest = snapshot.manifest(stage)
    if only and only not in manifest.rounds:
        raise unknown("round", only, manifest.rounds)
    names = [only] if only else [manifest.result, *reversed(manifest.rounds)]
    return [snapshot.table(stage, name) for name in names if manifest.rounds[name].units]


def _read(table: Table, spec: ArraySpec, index: int) -> Array:
    return table[index].view(spec)


def _coordinates(snapshot: Snapshot, by_image: ImageDims) -> dict[str, xr.Variable]:
    coords = {}
    for dim, (table, along) in by_image.items():
        shapes = table.shapes(along.name)[:, :1]
        specs = [ArraySpec(f"{dim}_image", "int64", (dim,), "The id of its image.")]
        specs += [replace(KEY, name=f"{dim}_key", dims=(dim,))]
        if dim == "image":
            coords[dim], specs = xr.Variable(dim, np.arange(shapes.sum())), [KEY]
        elif dim == "object":
            specs.append(OBJECT_ID)
        for spec in specs if dim != "mask_byte" else ():
            read = partial(_read_coordinate, snapshot.catalog, table, along, spec)
            coords[spec.name] = _lazy(spec, read, shapes)
    return coords


def _read_coordinate(
    catalog: Table, table: Table, along: ArraySpec, spec: ArraySpec, index: int
) -> Array:
    unit = table[index]
    counts = unit.view(along.counts) if along.counts else np.ones(unit.shard(along).shape[0], int)
    rows = np.repeat(np.arange(len(counts)), counts)
    images = index * table.span + rows
    if spec == OBJECT_ID:
        return object_id(images, np.arange(len(rows)) - offsets(counts)[rows])
    return catalog.at(KEY, images) if spec.dtype == "str" else images


def _one_image(
    snapshot: Snapshot, dataset: xr.Dataset, by_image: ImageDims, key: Location
) -> xr.Dataset:
    """Keep one image's rows, and decode its features and masks."""
    image = snapshot.image_id(key)
    if not by_image or image >= dataset.sizes.get("image", image + 1):
        raise UsageError(f"{dataset.stage} has no rows for {key}.", "Open it without `image`.")
    rows = {
        dim: slice(table.first_row(spec, image), table.first_row(spec, image + 1))
        if spec.counts
        else image
        for dim, (table, spec) in by_image.items()
    }
    names = [name for name, array in dataset.items() if array.dims[0] in rows]
    dataset = load_method(snapshot.record.method).decoded(
        dataset[names].isel(rows, missing_dims="ignore")
    )
    for name, array in list(dataset.items()):
        if array.dtype == np.int8 and "up to scale" in array.meaning:
            dataset[name] = array.dims, l2_normalise(array.values), array.attrs
    width, height, _ = snapshot.images.at(GEOMETRY, np.array([image]))[0].tolist()
    for box, packed in MASKS_OF_BOXES.items():
        if {box, *packed} <= dataset.keys():
            boxes, *stored = (dataset[name].values for name in (box, *packed))
            read = partial(_full_mask, boxes, unpack_masks(*stored), width, height)
            spec = ArraySpec("mask", "bool", (str(dataset[box].dims[0]), "y", "x"), "Its pixels.")
            mask = _lazy(spec, read, np.tile([1, height, width], (len(boxes), 1)))
            dataset = dataset.drop_vars(packed).assign(mask=mask)
    return dataset


def _full_mask(boxes: Array, masks: list[Mask | None], width: int, height: int, row: int) -> Array:
    found = FoundObject(0, tuple(boxes[row].tolist()), 0, 0, np.zeros(0, np.float32), masks[row])
    return found.mask(width, height)[None]
