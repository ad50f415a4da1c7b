"""Compares what xarray gives with what findling's own readers do."""

import numpy as np
import xarray as xr

import findling
from findling.pipeline.registry import load_method
from findling.pipeline.snapshot.snapshot import Snapshot


def opened(store, group="objects", **options):
    return xr.open_dataset(store, engine="findling", group=group, **options)


def assert_same_as_units(variable, table, spec):
    assert variable.shape[0] == table.rows(spec)
    values, start = variable.values, 0
    for unit in table:
        part = unit.read(spec)
        rows = values[start : start + len(part)].copy()
        within = tuple(map(slice, part.shape))
        np.testing.assert_array_equal(rows[within], part, strict=True)
        if spec.dtype != "str":
            rows[within] = 0
            assert not rows.any()  # the padding
        start += len(part)


def assert_declared_arrays_are_whole(store):
    """Return the names of the declared arrays that the store does not have."""
    snapshot, absent = Snapshot.of(store), set()
    tree = xr.open_datatree(store, engine="findling", chunks={})
    for stage in load_method(snapshot.record.method).stages():
        manifest = snapshot.manifest(stage.name)
        tables = [snapshot.table(stage.name, name) for name in (*manifest.rounds, manifest.result)]
        for spec in stage.outputs:
            holders = [t for t in tables if len(t) and spec.name in t[0].metadata.shapes]
            if not holders:
                absent.add(spec.name)
                continue
            table, variable = holders[-1], tree[stage.name][spec.name]
            assert (variable.dims, variable.attrs["meaning"]) == (spec.dims, spec.meaning)
            lengths = [len(unit.read(spec)) for unit in table]
            assert list(filter(None, variable.chunks[0])) == list(filter(None, lengths))
            assert_same_as_units(variable, table, spec)
            if spec.counts:  # found by its name alone: DIM_count, or X_byte_count for X_bits
                assert table.spec(spec.name).counts == spec.counts
    return absent


def assert_images_are_decoded(store, count=3):
    images = [image for image in findling.open(store).images() if image.objects]
    for image in (*images[: count - 1], images[-1]):
        one = opened(store, image=image.key)
        assert one.object_id.values.tolist() == [found.id for found in image.objects]
        masks = [found.mask(image.width, image.height) for found in image.objects]
        np.testing.assert_array_equal(one.mask.values, masks, strict=True)
        np.testing.assert_array_equal(one.embedding, [found.embedding for found in image.objects])
        categories = opened(store, "categories", image=image.key).category
        assert categories.values.tolist() == [found.category for found in image.objects]
