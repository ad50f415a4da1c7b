import json
import os
import shutil
import threading
import weakref

import fsspec
import pytest
import yaml

import findling
from findling.pipeline.results.results import Results
from findling.storage_schemas.errors import SourceFileError, UsageError
from support import samples
from support.awkward import keys_by_file
from support.made_store import crowd, write_store


def accepted(store):
    results = findling.open(store)
    return [
        o for image in results.images() for o in image.objects if o.score >= results.label_score
    ]


def test_the_classes_are_those_of_the_exported_objects(finished, tmp_path):
    objects = accepted(finished)
    assert findling.export(finished, tmp_path / "a.json") == len(objects) > 0
    categories = json.loads((tmp_path / "a.json").read_bytes())["categories"]
    assert [each["id"] - 2 for each in categories] == sorted({o.category for o in objects})


@pytest.mark.parametrize("format", ["coco", "crops"])
def test_images_are_not_held_in_memory(finished, tmp_path, monkeypatch, format):
    alive, (first, *_) = weakref.WeakSet(), findling.open(finished).images()

    def images(*_, **__):
        for _ in range(400):
            assert len(alive) <= 130
            alive.add(image := type(first)(first.id, first.key, first.width, first.height, ()))
            yield image

    monkeypatch.setattr(type(first), "__hash__", object.__hash__)
    monkeypatch.setattr(type(first), "__eq__", object.__eq__)
    monkeypatch.setattr(Results, "images", images)
    assert findling.export(finished, tmp_path / "out", format=format) == 0


def test_small_pictures_are_copied_without_a_thread_or_a_sync_for_each(tmp_path, monkeypatch):
    store, calls = write_store(tmp_path, crowd(200, 1, 2), size=(160, 120)), []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda own: calls.append(start(own)))
    monkeypatch.setattr(os, "fsync", calls.append)
    assert findling.export(store, tmp_path / "out", format="yolo") == 200
    assert len(calls) < 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "does not tell the format"),
        ({"format": "yolov8"}, "Did you mean yolo"),
        ({"format": "yolo", "shapes": "masks"}, "boxes or polygons"),
        ({"format": "yolo", "val_fraction": 20}, "such as 0.2"),
        ({"format": "coco", "val_fraction": 0.1}, "for yolo and voc"),
        ({"format": "coco", "keep_metadata": True}, "does not apply to coco"),
        ({"format": "yolo", "min_score": 2}, "between 0 and 1"),
        ({"format": "yolo", "names": "absent.json"}, "no names file"),
        ({"format": "label-studio", "image_url": "https://a:b@example.org"}, "password"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(finished, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        findling.export(finished, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_dataset_follows_its_collection(store, source):
    out = source / "dataset"  # inside the source, which must not take it in
    findling.export(store, out, format="yolo")
    before, files = keys_by_file(out), samples.files_below(out)

    (source / "0003.jpg").unlink()
    with pytest.raises(SourceFileError, match=r"0003\.jpg"):
        findling.export(store, out, format="yolo", min_score=0)
    assert samples.files_below(out) == files

    samples.write_pictures(source / "!first", range(100, 110))
    samples.picture(200)[0].save(source / "0001.bmp")
    held = next(key for file, key in before.items() if "/val/" in file and key != "0003.jpg")
    shutil.copy(source / held, source / "!copy.jpg")
    findling.resume(store, workers=0)
    findling.export(store, out, format="yolo")
    after = keys_by_file(out)
    assert len(after) == len(before) + 11 == len(list(out.glob("images/*/*")))
    assert {key for _, key in before.items() - after.items()} == {"0003.jpg"}
    assert after["images/val/_copy.jpg"] == "!copy.jpg"


@pytest.mark.slow
@pytest.mark.parametrize("format", ["coco", "parquet", "label-studio"])
def test_a_bucket_gets_what_a_disk_gets(awkward, tmp_path, bucket, format):
    for out in (tmp_path / "out", f"{bucket}/out", f"{bucket}/out"):
        url = {"image_url": f"{bucket}/out/images"} if out == tmp_path / "out" else {}
        findling.export(awkward.store, out, format=format, **(url if "label" in format else {}))

    def contents(folder):
        files, root = fsspec.core.url_to_fs(str(folder), skip_instance_cache=True)
        return {path.removeprefix(root): files.cat_file(path) for path in files.find(root)}

    assert contents(bucket) == contents(tmp_path) != {}


@pytest.mark.slow
def test_one_image_makes_a_dataset(tiny, tmp_path, caplog):
    source = samples.write_pictures(tmp_path / "source", [0])
    findling.discover(source, tmp_path / "store", settings=tiny, workers=0)
    findling.export(tmp_path / "store", tmp_path / "out", format="yolo")
    description = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())
    assert (description["val"], description["names"]) == ("images/train", {0: "uncategorised"})
    assert "No image is held out" in caplog.text
