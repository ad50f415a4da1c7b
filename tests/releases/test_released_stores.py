"""What a release stored must open, whole, in every later one."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet
import pytest
import yaml

import findling
from support import release, samples


@pytest.fixture(scope="module", params=release.ARCHIVES, ids=lambda path: path.name)
def unpacked(request, tmp_path_factory):
    return release.unpack(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module", params=release.METHODS)
def folder(request, unpacked):
    return unpacked / request.param


def test_a_release_is_pinned():
    assert release.ARCHIVES


def test_it_verifies_inspects_and_searches_as_it_did(folder):
    assert findling.verify(folder / "store").damaged == []
    then, now = json.loads((folder / "readings.json").read_text()), release.readings(folder)
    assert len(then["search"]) == 5
    for match in then["search"]:
        match["similarity"] = pytest.approx(match["similarity"], abs=2e-4)
    assert now == then


def _yolo_boxes(folder):
    names = yaml.safe_load((folder / "data.yaml").read_text())["names"]
    return {
        path.name: [
            (names[int(number)], *box)
            for number, *box in map(str.split, path.read_text().splitlines())
        ]
        for path in folder.glob("labels/*/*.txt")
    }


def _cvat_boxes(path):
    images = ElementTree.parse(path).iter("image")
    return [(image.attrib, [box.attrib for box in image]) for image in images]


def test_it_exports_what_it_did(folder, tmp_path):
    then, now = folder / "exported", tmp_path / "exported"
    before = samples.files_below(folder / "store")
    release.export_all(folder, now)
    assert samples.files_below(folder / "store") == before
    assert (now / "objects.csv").read_bytes() == (then / "objects.csv").read_bytes()
    tables = [pyarrow.parquet.read_table(each / "objects.parquet") for each in (then, now)]
    assert len(tables[0]) > 10
    for name in tables[0].column_names:
        old, new = (table[name].to_pylist() for table in tables)
        assert np.allclose(old, new, atol=1e-6) if name == "embedding" else old == new
    old, new = (json.loads((each / "masks.json").read_text()) for each in (then, now))
    assert old["annotations"]
    assert new == old
    assert _cvat_boxes(now / "boxes.xml") == _cvat_boxes(then / "boxes.xml")
    assert _yolo_boxes(now / "yolo") == _yolo_boxes(then / "yolo") != {}


def test_its_yolo_export_hands_on_its_class_numbers(folder, tmp_path):
    then = folder / "exported/yolo"
    now = shutil.copytree(then, tmp_path / "yolo")
    names = release.names_file(folder)
    findling.export(folder / "store", now, names=names, **release.EXPORTS["yolo"])
    old, new = (yaml.safe_load((each / "data.yaml").read_text())["names"] for each in (then, now))
    assert old.items() <= new.items()
    assert _yolo_boxes(now) == _yolo_boxes(then)


def test_its_gallery_and_its_pictures_are_drawn(folder, tmp_path):
    store, names = folder / "store", release.names_file(folder)
    page = findling.report(store, tmp_path / "gallery", names=names)
    key = findling.open(store).objects(0).key.iloc[0]
    assert key in page.read_text()
    assert not names or "=knight" in page.read_text()
    assert findling.inspect_image(store, key, tmp_path / "sheet.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_frozen_store_still_grows_frozen(tmp_path):
    folder = release.unpack(release.ARCHIVES[0], tmp_path) / "lod"
    store, names = folder / "store", release.names_file(folder)
    before = findling.open(store, names=names).objects(0)
    release.write_shapes(folder / "images", [18])  # one more ball
    assert findling.discover(folder / "images", store, frozen=True, workers=0).frozen
    after = findling.open(store, names=names).objects(0)
    assert after[after.key != "18.jpg"].equals(before)
    assert after[after.key == "18.jpg"].name.iloc[0] == "=knight"
