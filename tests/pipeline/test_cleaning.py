"""A full disk, and what `clean` does about it."""

import pytest

import findling
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files
from support import samples
from support.small_disk import quota


def test_clean_frees_a_full_disk(store):
    findling.resume(store, settings={"categories.smallest": 6}, workers=0)
    objects = samples.objects_by_key(store)
    stale = [at / f"zarr.json.0{PARTIAL_SUFFIX}" for at in (store, *store.glob("features/*/*-*/"))]
    others = [folder / "findling-x.json" for folder in (store, *store.glob("categories/*/"))]
    others.append(store / f".export{PARTIAL_SUFFIX}")
    for path in stale + others:
        path.write_bytes(b"x")
    planned = findling.clean(store, dry_run=True)
    with quota(store, 0):
        assert findling.clean(store, dry_run=True) == planned
        assert findling.clean(store) == planned
    assert planned.units > 0
    assert [path for path in stale + others if path.exists()] == others
    assert (findling.verify(store).damaged, samples.objects_by_key(store)) == ([], objects)


def test_clean_on_a_full_disk_leaves_a_live_writer_alone(store):
    partial = store / f"zarr.json.0{PARTIAL_SUFFIX}"
    partial.touch()
    with (
        lease.hold(Files(str(store)), "resume"),
        quota(store, 0),
        pytest.raises(findling.FindlingError, match="in use by"),
    ):
        findling.clean(store)
    assert partial.exists()


def test_a_run_that_fills_the_disk_says_so_and_resumes(pictures, tiny, expected, tmp_path):
    with quota(tmp_path, 50_000), pytest.raises(findling.FindlingError, match="Free some space"):
        findling.discover(pictures, tmp_path, settings=tiny, workers=0)
    assert not list(tmp_path.rglob(f"*{PARTIAL_SUFFIX}"))
    findling.resume(tmp_path, workers=0)
    assert samples.objects_by_key(tmp_path) == expected
