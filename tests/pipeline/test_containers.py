"""Members, pages and frames are images like any other, from the listing to the exports."""

import csv
import io
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import findling
from findling.pipeline.cli import run_commands
from findling.stages.sources import fetching
from findling.storage_schemas.errors import StorageError
from support import samples
from support.containers import write_tar, write_video, write_zip
from support.labels import true_label, write_coco

pytestmark = pytest.mark.slow

AWKWARD = ["../x.png", "/x.png", "x.png", "x.png"]


def png(number):
    file = io.BytesIO()
    samples.picture(number)[0].save(file, "PNG", compress_level=1)
    return file.getvalue()


def write_clip(path, numbers):
    """One picture for each second."""
    pictures = (np.asarray(samples.picture(number)[0].resize((160, 128))) for number in numbers)
    return write_video(path, (picture for picture in pictures for _ in range(5)), rate=5)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny):
    """A folder with a `source` and its `store`, which no test may change."""
    folder = tmp_path_factory.mktemp("mixed")
    (source := folder / "source").mkdir()
    members = [(f"{number}.png", png(number)) for number in (2, 0, 1)]
    for name, data in members:
        (source / name).write_bytes(data)
    write_zip(source / "a.zip", members)
    write_tar(source / "a.tar", [*members, ("0.cls", b"7"), ("bad.png", png(3)[:40])])
    write_tar(source / "odd.tar", [(name, png(10 + n)) for n, name in enumerate(AWKWARD)])
    first, *others = (samples.picture(number)[0] for number in range(3))
    first.save(source / "a.tif", save_all=True, append_images=others, compression="tiff_lzw")
    first.save(source / "moving.gif", save_all=True, append_images=others)
    for clip in range(4):
        write_clip(source / f"{clip}.mp4", range(20 + 3 * clip, 23 + 3 * clip))
    findling.discover(source, folder / "store", settings=tiny, workers=0)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """Counts the reads of each source file, by its name."""
    counts, real = Counter(), fetching.read_file

    def read_file(location, *others):
        counts[Path(location).name] += 1
        return real(location, *others)

    monkeypatch.setattr(fetching, "read_file", read_file)
    return counts


@pytest.fixture
def copied(mixed, tmp_path):
    source, store = (shutil.copytree(mixed / name, tmp_path / name) for name in ("source", "store"))
    findling.resume(store, source=source, workers=0)
    return source, store


def test_an_image_has_the_same_objects_loose_in_an_archive_and_as_a_page(mixed):
    objects = samples.objects_by_key(mixed / "store")
    for number in range(3):
        keys = [f"a.zip#{number}.png", f"a.tar#{number}.png", f"a.tif#{number}"]
        assert objects[f"{number}.png"]
        assert [objects[key] for key in keys] == [objects[f"{number}.png"]] * 3
    assert [key for key in objects if key.startswith(("a.tar", "0.mp4"))] == [
        *("0.mp4#0", "0.mp4#5", "0.mp4#10"),
        *("a.tar#2.png", "a.tar#0.png", "a.tar#1.png"),
    ]


def test_the_summary_names_failed_members_and_files_that_were_read_in_part(mixed, capsys):
    run_commands._summarise(findling.status(mixed / "store"), str(mixed / "store"))
    summary = capsys.readouterr().out
    assert "31 files: 29 ok, 1 skipped, 1 failed.\n  a.tar#bad.png: damaged" in summary
    assert "1 read only in part, such as moving.gif: first of 3 frames" in summary


def test_exports_keep_parts_distinct_inside_their_folder_and_clips_on_one_side(mixed, tmp_path):
    findling.export(mixed / "store", tmp_path / "deep/out", format="yolo", val_fraction=0.5)
    assert [path.name for path in tmp_path.rglob("*") if "out" not in path.parts] == ["deep"]
    with open(tmp_path / "deep/out/images.csv", encoding="utf-8-sig") as file:
        files = {row["key"]: tmp_path / "deep/out" / row["file"] for row in csv.DictReader(file)}
    assert len(set(files.values())) == 29
    for number, name in enumerate([*AWKWARD[:3], "x.png~2"]):
        assert files[f"odd.tar#{name}"].read_bytes() == png(10 + number)
    assert np.array_equal(Image.open(files["a.tif#2"]), samples.picture(2)[0])
    assert files["0.mp4#5"].name == "0.mp4_5.jpg"
    sides = [{files[f"{clip}.mp4#{n}"].parent.name for n in (0, 5, 10)} for clip in range(4)]
    assert [len(each) for each in sides] == [1] * 4
    (tmp_path / "deep/out/images.csv").unlink()  # so that only the names are left to go by
    scores = findling.evaluate(mixed / "store", truth=tmp_path / "deep/out")
    assert (scores.images.scored, scores.corloc) == (29, 100)


def test_tables_have_the_times_of_frames(mixed, tmp_path):
    times = findling.open(mixed / "store").objects(0).groupby("key").time.first()
    assert (times["1.mp4#10"], np.isnan(times["0.png"])) == (2, True)
    for kind in ("csv", "counts"):
        findling.export(mixed / "store", tmp_path / f"{kind}.csv", format=kind, min_score=0)
        with open(tmp_path / f"{kind}.csv", encoding="utf-8-sig") as file:
            times = {row["key"]: row["time"] for row in csv.DictReader(file)}
        assert (times["1.mp4#10"], times["0.png"]) == ("2.0", "")


def test_parts_are_drawn_and_searched(mixed, tmp_path):
    page = findling.report(mixed / "store", tmp_path / "gallery").read_text()
    assert "2.mp4#5" in page
    assert "has changed since it was read" not in page
    matches = findling.search(mixed / "store", "1.mp4#5", box=(30, 30, 150, 100), count=3)
    assert len(matches) == 3


@pytest.mark.parametrize("named_by", ["key", "export"])
def test_parts_are_taught_and_labelled_like_another_store(named_by, tmp_path, tiny):
    source, store, out = (tmp_path / name for name in ("source", "store", "out"))
    source.mkdir()
    write_tar(source / "a.tar", [(f"deep/{number}.png", png(number)) for number in range(3)])
    first, *others = (samples.picture(number)[0] for number in range(3, 6))
    first.save(source / "a.tif", save_all=True, append_images=others)
    findling.discover(source, store, settings=tiny | {"teaching.views": 36}, workers=0)
    keys = names = [*(f"a.tar#deep/{n}.png" for n in range(3)), *(f"a.tif#{n}" for n in range(3))]
    if named_by == "export":
        findling.export(store, out, format="yolo", min_score=0)
        with open(out / "images.csv", encoding="utf-8-sig") as file:
            files = {row["key"]: Path(row["file"]).name for row in csv.DictReader(file)}
        names = [files[key] for key in keys]
    labels = {name: [true_label(number)] for number, name in enumerate(names)}
    findling.teach(store, write_coco(tmp_path / "labels.json", labels), workers=0)
    findling.discover(source, tmp_path / "like", like=store, workers=0)
    taught, like = findling.open(store), findling.open(tmp_path / "like")
    for number, key in enumerate(keys):
        box, name = true_label(number)
        own, alike = (each.image(key).objects[0] for each in (taught, like))
        assert (list(own.box), taught.names.name(own.category)) == (box, name)
        assert like.names.name(alike.category) == name


def test_only_new_or_changed_containers_are_opened(copied, reads):
    source, store = copied
    before = {image.key: image.id for image in findling.open(store).images()}
    write_tar(source / "b.tar", [("new.png", png(50))])
    reads.clear()
    assert findling.resume(store, until="features", workers=0).images.listed == 32
    assert (set(reads), reads["a.tar"]) == ({"a.tar", "b.tar"}, 1)  # its failed member
    (source / "a.tar#0.png").write_bytes(png(51))
    findling.resume(store, settings={"catalog.frame_rate": 0.1}, workers=0)
    after = {image.key: image.id for image in findling.open(store).images()}
    assert after.keys() - before == {"b.tar#new.png", "a.tar#0.png~2"}
    assert before.keys() - after == {f"{clip}.mp4#{n}" for clip in range(4) for n in (5, 10)}
    assert all(after[key] == before[key] for key in after.keys() & before)


def test_a_container_that_cannot_be_read_keeps_its_results(copied, monkeypatch):
    source, store = copied
    before, real = samples.objects_by_key(store), fetching.read_file

    def read_file(location, *others):
        if location.endswith((".mp4", ".tif", ".zip")):
            raise StorageError(f"Cannot read {location}: Permission denied.")
        return real(location, *others)

    monkeypatch.setattr(fetching, "read_file", read_file)
    for path in source.iterdir():
        path.chmod(0o600)
    assert findling.resume(store, workers=0).images.ok == 29
    assert samples.objects_by_key(store) == before


def test_a_file_that_lacks_the_chosen_channel_does_not_keep_its_results(tmp_path, tiny):
    source, store = samples.write_pictures(tmp_path / "source", range(3)), tmp_path / "store"
    tifffile.imwrite(source / "a.tif", np.asarray(samples.picture(3)[0]))
    findling.discover(source, store, settings=tiny, until="features", workers=0)
    after = findling.resume(store, settings={"catalog.channels": 4}, until="features", workers=0)
    assert (after.images.ok, after.images.failed) == (3, 1)


def test_a_retry_fetches_only_the_files_that_failed(tmp_path, tiny, reads, monkeypatch):
    source, real = samples.write_pictures(tmp_path / "source", range(7)), fetching.read_file

    def read_file(location, *others):
        if location.endswith(("2.jpg", "4.jpg")):
            raise StorageError(f"Cannot read {location}: the server answered 503.")
        return real(location, *others)

    with monkeypatch.context() as patched:
        patched.setattr(fetching, "read_file", read_file)
        findling.discover(source, tmp_path / "store", settings=tiny, until="features", workers=0)
    reads.clear()
    assert findling.resume(tmp_path / "store", until="features", workers=0).images.ok == 7
    assert reads == {"0002.jpg": 1, "0004.jpg": 1}


def test_a_file_that_changed_before_a_run_that_only_listed_is_read_again(tmp_path, tiny, reads):
    source, store = samples.write_pictures(tmp_path / "source", range(3)), tmp_path / "store"
    findling.discover(source, store, settings=tiny, until="features", workers=0)
    samples.picture(9)[0].save(source / "0001.jpg")
    findling.resume(store, until="catalog", workers=0)
    reads.clear()
    findling.resume(store, until="features", workers=0)
    assert reads["0001.jpg"] == 1


@pytest.mark.parametrize(("name", "write"), [("a.tar", write_tar), ("a.zip", write_zip)])
def test_a_shuffled_shard_on_s3_takes_few_requests(
    name, write, pictures, tiny, bucket, s3_service, tmp_path, reads
):
    paths = sorted(pictures.iterdir())
    members = [(path.name, path.read_bytes()) for path in paths[1::2] + paths[::2]]
    s3_service.filesystem().put(write(tmp_path / name, members), f"{bucket}/shards/{name}")
    options = {"settings": tiny, "until": "features", "workers": 0}
    assert findling.discover(f"{bucket}/shards", tmp_path / "store", **options).images.ok == 70
    assert 0 < reads[name] <= 7
