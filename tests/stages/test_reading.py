import shutil
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image

import findling
from findling.pipeline.progress import Observer
from findling.stages.sources import fetching
from findling.stages.sources.listing import list_source
from findling.storage_schemas.errors import StorageError
from support import samples


def statuses(store):
    return {file.key: (file.status, file.reason) for file in findling.open(store).files()}


def test_every_file_gets_a_status_and_none_ends_the_run(tmp_path, tiny):
    source, store = samples.write_pictures(tmp_path / "source", range(3)), tmp_path / "store"
    whole = (source / "0000.jpg").read_bytes()
    contents = {
        "empty.jpg": b"",
        "text.png": b"hello",
        "cut.jpg": whole[:-200],
        "really.dat": whole,
    }
    contents |= {
        "broken.jpg": whole[:30],
        "LICENSE": b"words",
        "big.jpg": whole * 100,
        "a.xml": b"",
    }
    for name, data in contents.items():
        (source / name).write_bytes(data)
    Image.new("L", (15, 300)).save(source / "thin.png")
    Image.new("L", (900, 900)).save(source / "vast.png")
    limits = {"catalog.max_pixels": 500_000, "catalog.max_megabytes": len(whole) * 50 / 1e6}
    counts = findling.discover(source, store, settings=tiny | limits, workers=0).images

    found = statuses(store)
    assert {key for key in found if found[key][0] == "failed"} == {
        "empty.jpg",
        "text.png",
        "broken.jpg",
    }
    skipped = {key for key in found if found[key][0] == "skipped"}
    assert skipped == {"LICENSE", "big.jpg", "a.xml", "thin.png", "vast.png"}
    assert all(reason for status, reason in found.values() if status != "ok")
    assert found["cut.jpg"] == ("ok", "truncated")
    assert (counts.listed, counts.ok, counts.skipped, counts.failed) == (13, 5, 5, 3)
    objects = samples.objects_by_key(store)
    assert objects["really.dat"] == objects["0000.jpg"] != []

    findling.resume(store, settings={"catalog.max_pixels": 10**6}, workers=0)
    assert statuses(store)["vast.png"] == ("ok", "")


def test_boxes_are_on_the_upright_image(tmp_path, tiny):
    source = samples.write_pictures(tmp_path / "source", range(12))
    upright, exif = samples.picture(20)[0], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.save(source / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(source / "turned.png", exif=exif)
    findling.discover(source, tmp_path / "store", settings=tiny, workers=0)
    objects = samples.objects_by_key(tmp_path / "store")
    assert objects["turned.png"] == objects["upright.png"] != []


def test_real_encodings_are_all_read(shared_data, tmp_path, tiny):
    outcome = findling.discover(shared_data / "formats", tmp_path, settings=tiny, workers=0)
    assert outcome.images.failed == 0
    assert {file.key.rpartition("/")[2] for file in outcome.files} == {
        "LICENSE",
        "LICENSE.txt",
        "SOURCE.txt",
        *("multipage.tiff#0", "multipage.tiff#1"),  # 10 × 10 pixels
    }


@pytest.fixture
def faults(monkeypatch):
    """Maps a file's name to what happens in place of reading it."""
    planned, real = {}, fetching.read_file
    monkeypatch.setattr(
        fetching,
        "read_file",
        lambda path, *rest: planned.get(path.rpartition("/")[2], real)(path, *rest),
    )
    return planned


def denied(path, *_):
    raise StorageError(f"Cannot read {path}: Permission denied.")


def never(*_):
    threading.Event().wait()


def test_passing_failures_are_tried_again(pictures, tmp_path, tiny, expected, faults):
    faults |= {"0003.jpg": denied, "0066.jpg": never}
    findling.discover(pictures, tmp_path, settings=tiny | {"run.read_seconds": 2}, workers=0)
    found = statuses(tmp_path)
    assert found["0003.jpg"] == ("failed", "could not be read: Permission denied")
    assert found["0066.jpg"] == ("failed", "could not be read: timed out after 2 seconds")

    faults.clear()
    assert findling.resume(tmp_path, workers=0).images.failed == 0
    assert findling.inspect(tmp_path, "features/class_token")[0].rounds[0].totals["described"] == 2
    assert samples.renumbered(samples.objects_by_key(tmp_path)) == samples.renumbered(expected)


@pytest.mark.parametrize(("fault", "message"), [(never, "stopped answering"), (denied, "only 10")])
def test_a_source_that_goes_away_stops_the_run(pictures, tmp_path, tiny, faults, fault, message):
    faults |= {f"{number:04d}.jpg": fault for number in range(10, 70)}
    with pytest.raises(findling.FindlingError, match=message):
        findling.discover(pictures, tmp_path, settings=tiny | {"run.read_seconds": 2}, workers=0)
    assert findling.status(tmp_path).state == "failed"


def test_a_source_that_vanishes_after_the_listing_stops_the_run(pictures, tmp_path, tiny):
    source = shutil.copytree(pictures, tmp_path / "source")

    class Unmount(Observer):
        def advance(self, stage, round_name, done, total):
            if done == 1:
                source.rename(tmp_path / "elsewhere")

    with pytest.raises(findling.FindlingError, match="has gone"):
        findling.discover(source, tmp_path / "store", settings=tiny, workers=0, observer=Unmount())


def test_a_large_file_that_is_no_image_is_not_read_whole(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1100, 1000), np.uint8)
    Image.fromarray(noise).save(tmp_path / "image.bin", "PNG")
    (tmp_path / "film.raw").write_bytes(noise.tobytes())
    files = list_source(str(tmp_path)).files
    assert [len(data) for data, _ in fetching.fetch(str(tmp_path), files, 60)] == [
        32,
        files[1].size,
    ]


def test_a_changed_source_file_is_not_drawn_under_old_boxes(store, source, tmp_path):
    shutil.copy(source / "0001.jpg", source / "0000.jpg")
    assert "0000.jpg has changed" in findling.report(store, tmp_path / "report").read_text()
