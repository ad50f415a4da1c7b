"""Ids, names and settings outlast passing failures, later runs and the loss of files."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import findling
from findling.stages.decoding.images import MissingDecoderError
from findling.stages.ingest import reading
from findling.stages.sources import fetching
from findling.storage_schemas.errors import StorageError
from support import samples
from support.named_store import grown_frozen_named


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny):
    return grown_frozen_named(tmp_path_factory.mktemp("named"), tiny)


@pytest.fixture(scope="module")
def identities(original):
    found = original.identities()
    assert list(found["images"]) != sorted(found["images"])
    assert 0 not in {category for _, category, _ in found["objects"].values()}
    return found


@pytest.fixture
def named(original, tmp_path):
    return replace(original, store=shutil.copytree(original.store, tmp_path / "store"))


def without_copies(store):
    """As release 0.1.0 left it."""
    shutil.rmtree(store / "findling-backup", ignore_errors=True)


@pytest.mark.parametrize(
    "pattern",
    [
        "zarr.json",
        "catalog/*/zarr.json",
        "catalog/*/files-*/key/c/0",
        "matching/*/zarr.json",
        "ranking/*/*/rank/c/0",
        "scale/*/scale-*/scale/c/0",
        "candidates/*/*/candidate_box/c/0/0",
        "calibration/zarr.json",
        "calibration/*/scorer-*/calibration/c/0",
        "categories/*/centres-*/zarr.json",
        "categories/*/ledger-*/group_category/c/0",
        "findling-backup/catalog/*/files-*/key/c/0",
    ],
)
def test_a_frozen_store_outlasts_the_loss_of_a_file(named, identities, pattern, tmp_path):
    next(named.store.glob(pattern)).write_bytes(b"")
    assert findling.verify(named.store).damaged
    assert findling.resume(named.store, workers=0).state == "complete"
    assert findling.verify(named.store).damaged == []
    assert named.identities() == identities
    assert findling.inspect_image(named.store, "0000.jpg", tmp_path / "sheet.png").exists()


def test_a_stage_that_was_dropped_while_frozen_is_learnt_again_later(named):
    shutil.rmtree(named.store / "matching")
    assert findling.resume(named.store, workers=0).state == "complete"
    outcome = findling.resume(named.store, frozen=False, workers=0)
    assert {(stage.state, stage.kept) for stage in outcome.stages} == {("complete", False)}


@pytest.mark.parametrize("folder", ["catalog", "scale", "calibration", "categories"])
def test_a_lost_folder_is_restored_unasked(named, identities, folder):
    shutil.rmtree(named.store / folder)
    findling.resume(named.store, workers=0)
    assert named.identities() == identities


@pytest.mark.parametrize("pattern", ["catalog/*/zarr.json", "catalog/*/files-*/key/c/0"])
def test_image_ids_outlast_a_catalog_with_no_copy(named, identities, pattern):
    without_copies(named.store)
    next(named.store.glob(pattern)).write_bytes(b"")
    findling.verify(named.store)
    findling.resume(named.store, workers=0)
    assert named.identities() == identities


def test_a_lost_record_with_no_copy_is_written_again_frozen(named, identities, tiny):
    without_copies(named.store)
    (named.store / "zarr.json").write_bytes(b"")
    with pytest.raises(findling.FindlingError, match="Run `findling discover` with the source"):
        findling.resume(named.store, workers=0)
    findling.discover(named.source, named.store, settings=tiny, workers=0)
    assert named.identities() == identities


def test_no_id_is_used_again_when_the_categories_and_their_copy_are_lost(named, identities):
    without_copies(named.store)
    shutil.rmtree(named.store / "categories")
    findling.resume(named.store, frozen=False, workers=0)
    now = set(findling.open(named.store).categories(0).index) - {-1}
    assert min(now) > max(category for _, category, _ in identities["objects"].values())


def deny_reading(monkeypatch, keys):
    real_read = fetching.read_file

    def read_file(location, *arguments, **options):
        if os.path.basename(location) in keys:
            raise StorageError(f"Cannot read {location}: Permission denied.")
        return real_read(location, *arguments, **options)

    monkeypatch.setattr(fetching, "read_file", read_file)


def deny_looking(monkeypatch, keys):
    real_stat = os.stat

    def stat(path, **options):
        if isinstance(path, str) and os.path.basename(path) in keys:
            raise OSError(errno.EIO, "Input/output error")
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat)


@pytest.mark.parametrize("deny", [deny_reading, deny_looking])
def test_a_known_file_that_cannot_be_read_keeps_its_results(
    store, source, expected, monkeypatch, caplog, deny
):
    keys = {f"{number:04d}.jpg" for number in range(0, 70, 7)}
    for mode in (0o200, 0o644):
        with monkeypatch.context() as patched:
            for key in keys:
                (source / key).chmod(mode)
            deny(patched, keys if mode == 0o200 else ())
            for _ in range(2):
                assert findling.resume(store, workers=0).images.ok == 70
                assert samples.objects_by_key(store) == expected
    assert caplog.text.count("10 known images cannot be read") == 2


def test_a_changed_file_that_cannot_be_read_has_no_results(store, source, monkeypatch):
    samples.picture(900)[0].save(source / "0003.jpg")
    deny_reading(monkeypatch, {"0003.jpg"})
    assert findling.resume(store, workers=0).images.failed == 1
    assert "0003.jpg" not in samples.objects_by_key(store)


def test_discover_keeps_the_settings_until_they_are_reset(store, pictures, tiny, expected):
    def count(**options):
        outcome = findling.discover(pictures, store, workers=0, **options)
        return outcome.settings["categories"]["count"], outcome.settings["categories"]["seed"]

    findling.resume(store, settings={"categories.count": 1}, workers=0)
    assert count(settings=tiny) == count() == (1, 0)
    assert count(seed=4) == count() == (1, 4)
    assert count(settings=tiny, reset=True) == (0, 0)
    assert samples.objects_by_key(store) == expected  # with the category ids of the start


def test_discover_keeps_the_method_and_the_preset(pictures, tmp_path, tiny):
    def run(store, **options):
        return findling.discover(pictures, tmp_path / store, until="catalog", **options)

    run("one", method="context", settings={"seeds.count": 9, "catalog.max_megabytes": 7})
    assert (run("one").method, run("one").settings["seeds"]["count"]) == ("context", 9)
    assert run("one", method="lod", settings=tiny).settings["catalog"]["max_megabytes"] == 7
    run("two", preset="thorough", settings=tiny)
    assert run("two").settings["features"]["close_cells"] > 0
    assert run("two", preset="default").settings["features"]["close_cells"] == 0


def test_a_reader_sees_one_run_or_is_told_of_the_change(store, source):
    before = findling.open(store).objects(0)
    reader = findling.open(store)
    next(reader.files())
    for name in ("0000.jpg", "0001.jpg"):
        (source / name).unlink()
    findling.resume(store, workers=0)
    assert reader.objects(0).equals(before)
    with pytest.raises(findling.FindlingError, match="has changed since it was opened"):
        reader.snapshot.table("ranking")
    findling.clean(store)
    with pytest.raises(findling.FindlingError, match="has changed since it was opened"):
        list(reader.images())


def test_a_read_only_store_is_verified(store, monkeypatch):
    next(store.glob("objects/*/*/score/c/0")).unlink()
    before = samples.files_below(store)

    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", read_only)  # with which every write begins
    assert [failure.stage for failure in findling.verify(store).damaged] == ["objects"]
    assert samples.files_below(store) == before


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000 + "]" * 5000, "[" + ".".join(["neighbours.count"] * 2500) + "]"],
    ids=["lists", "tables"],
)
def test_deeply_nested_settings_are_refused(pictures, tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(findling.UsageError, match=r"nested too deeply|cannot be a table"):
        findling.discover(pictures, tmp_path / "store", config=tmp_path / "deep.toml")


def test_only_the_deep_images_of_an_older_store_are_read_again(tmp_path, tiny, monkeypatch):
    source, store = samples.write_pictures(tmp_path / "source", range(3)), tmp_path / "store"
    grey = samples.picture(5)[0].convert("L")
    grey.save(source / "plain.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) + 29_000).save(source / "deep.png")
    real_decode = reading.decode
    with monkeypatch.context() as older:
        older.setattr(reading, "_EIGHT_BIT_SUFFIXES", ("",))
        older.setattr(reading, "decode", lambda *a, **k: replace(real_decode(*a, **k), note=""))
        findling.discover(source, store, settings=tiny, until="features", workers=0)
    findling.resume(store, until="features", workers=0)
    totals = findling.inspect(store, "features/status")[0].rounds[0].totals
    assert (totals["described"], totals["reused"]) == (1, 4)


def test_a_file_that_lacked_its_decoder_is_tried_again(tmp_path, tiny, monkeypatch):
    source, store = samples.write_pictures(tmp_path / "source", range(2)), tmp_path / "store"
    real_decode, needy = reading.decode, (source / "0001.jpg").read_bytes()

    def decode(data, **options):
        if data == needy:
            raise MissingDecoderError("it needs a decoder")
        return real_decode(data, **options)

    with monkeypatch.context() as patched:
        patched.setattr(reading, "decode", decode)
        first = findling.discover(source, store, settings=tiny, until="features", workers=0)
    assert (first.images.ok, findling.resume(store, until="features", workers=0).images.ok) == (
        1,
        2,
    )
