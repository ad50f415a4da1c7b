import json
import warnings

import pytest
import xarray
import zarr

import findling
from findling.pipeline.registry import load_method
from support import samples


@pytest.mark.parametrize("name", ["notes.txt", "zarr.json", "catalog/mine.txt"])
def test_a_foreign_folder_is_never_touched(name, pictures, tmp_path, tiny):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"zarr_format": 3, "node_type": "group"}')
    before = samples.files_below(tmp_path)
    for command in (findling.resume, findling.verify, findling.clean, findling.status):
        with pytest.raises(findling.UsageError, match="not a findling store"):
            command(tmp_path)
    with pytest.raises(findling.UsageError, match="not a findling store"):
        findling.discover(pictures, tmp_path, settings=tiny)
    assert samples.files_below(tmp_path) == before


def test_a_newer_format_is_refused(store):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["findling"]["format"] += 1
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(findling.UsageError, match="newer findling"):
        findling.resume(store)


def test_a_lost_record_is_rebuilt_without_redoing_work(store, pictures, tiny, expected):
    for place in (store, store / "findling-backup"):
        (place / "zarr.json").write_bytes(b"")
    before = samples.files_below(store / "features")
    with pytest.raises(findling.FindlingError, match="findling discover"):
        findling.status(store)
    findling.discover(pictures, store, settings=tiny, workers=0)
    assert samples.files_below(store / "features") == before
    assert samples.objects_by_key(store) == expected


def test_plain_zarr_and_xarray_open_it_and_every_array_is_declared(finished, pictures):
    with warnings.catch_warnings(action="error"):
        root = zarr.open_group(finished, mode="r")
        arrays = {path: node for path, node in root.members(None) if isinstance(node, zarr.Array)}
        tree = xarray.open_datatree(finished, engine="zarr", consolidated=False)
    record = root.attrs["findling"]
    assert (record["format"], record["source"]) == (1, str(pictures))
    assert record["versions"]["zarr"] == zarr.__version__
    declared = {
        (s.name, spec.name): spec for s in load_method("lod").stages() for spec in s.outputs
    }
    for path, array in arrays.items():
        spec = declared[path.removeprefix("findling-backup/").partition("/")[0], array.basename]
        assert (tree[path].dims, tree[path].attrs["meaning"]) == (spec.dims, spec.meaning)
    never_seen = set(declared) - {
        (path.partition("/")[0], a.basename) for path, a in arrays.items()
    }
    assert all(name.startswith("unread") or stage == "classes" for stage, name in never_seen)
