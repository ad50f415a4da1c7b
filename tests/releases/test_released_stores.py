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
    old, new = ((each / "objects.csv").read_bytes().splitlines() for each in (then, now))
    assert [line.rsplit(b",", 4)[0] for line in new] == old  # the measures and the time are new
    shutil.copy(then / "objects.csv", now)
    findling.export(folder / "store", now / "objects.csv")  # and it knows its earlier table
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


@pytest.mark.parametrize(
    "folder",
    # The other methods' pictures need kernels that take long to compile.
    [pytest.param(m, marks=[] if m == "lod" else pytest.mark.slow) for m in release.METHODS],
    indirect=True,
)
def test_its_gallery_and_its_pictures_are_drawn(folder, tmp_path):
    store, names = folder / "store", release.names_file(folder)
    page = findling.report(store, tmp_path / "gallery", names=names)
    key = findling.open(store).objects(0).key.iloc[0]
    assert key in page.read_text()
    assert not names or "=knight" in page.read_text()
    assert findling.inspect_image(store, key, tmp_path / "sheet.png").stat().st_size > 10_000


@pytest.fixture
def old(tmp_path):
    """The default method's folder from release 0.1.0, for a test to change."""
    return release.unpack(release.ARCHIVES[0], tmp_path) / "lod"


@pytest.mark.slow
def test_the_old_store_is_searched_by_an_outside_file_and_by_a_box(old):
    release.shapes_picture(18).save(old / "ball.png")
    x0, y0, x1, y1 = findling.open(old / "store").image("04.jpg").objects[0].box
    inner = (x0 + 9, y0 + 9, x1 - 9, y1 - 9)
    for kind, (query, box) in enumerate([(old / "ball.png", None), ("04.jpg", inner)]):
        matches = findling.search(old / "store", query, box=box, count=3)
        assert [int(match.key[:2]) % 3 for match in matches] == [kind] * 3
        assert matches[0].similarity < 1


@pytest.mark.slow
def test_the_old_store_is_brought_up_to_date_with_its_ids_and_names(old):
    source, store = old / "images", old / "store"

    def identities():
        results = findling.open(store, names=release.names_file(old))
        best = results.objects(0).groupby("key").first()
        return {key: (row.image_id, row.category, row["name"]) for key, row in best.iterrows()}

    before, files = identities(), samples.files_below(store)
    assert {"étoile", "=knight"} <= {name for _, _, name in before.values()}
    release.write_shapes(source, [18])  # one more ball
    with pytest.raises(findling.UsageError, match="another release") as refusal:
        findling.discover(source, store, frozen=True, workers=0)
    assert "findling resume --no-frozen" in refusal.value.remedy
    assert samples.files_below(store) == files

    outcome = findling.discover(source, store, workers=0)
    assert (outcome.state, outcome.settings["features"]["cells"]) == ("complete", 240)
    after = identities()
    assert after.pop("18.jpg")[2] == "=knight"
    assert before.items() <= after.items()
    # The others are the tents, which were uncategorised, and so dropped.
    assert {int(key[:2]) % 3 for key in after.keys() - before} <= {2}

    retired = ("proposals", "orientation", "descriptors", "foreground")
    assert all(list(store.glob(f"{stage}/*/*")) for stage in retired)
    objects = samples.objects_by_key(store)
    findling.clean(store)
    assert [path for stage in retired for path in store.glob(f"**/{stage}")] == []
    assert (findling.verify(store).damaged, samples.objects_by_key(store)) == ([], objects)
