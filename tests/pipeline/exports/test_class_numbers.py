"""Each made store stands for the same collection at another time."""

import json

import pytest
import yaml

import findling
from findling.pipeline.exports.folder import Folder
from support import samples
from support.made_store import File, Thing, write_store

NUMBERED = ["yolo", "voc", "coco"]
NAMES = {0: "pawn", 1: "rook", 2: "knight", 4: "rook"}


def store_of(folder, categories):
    return write_store(folder, [File(f"{each}.jpg", (Thing(each),)) for each in categories])


def numbers(store, out, format, names=None, drop=(), **options):
    """Export, and return each class's number by its name."""
    if names is not None:
        options["names"] = out.with_suffix(".names")
        options["names"].write_text(json.dumps({"names": names, "drop": drop}))
    findling.export(store, out, format=format, **options)
    if format == "coco":
        listed = [(each["id"], each["name"]) for each in json.loads(out.read_text())["categories"]]
    elif format == "voc":
        listed = list(enumerate(json.loads((out / "dataset_meta.json").read_text())["labels"]))
    else:
        listed = list(yaml.safe_load((out / "data.yaml").read_text())["names"].items())
        assert [number for number, _ in listed] == list(range(len(listed)))
    by_name = {name: number for number, name in listed}
    assert len(listed) == len(by_name) == len(set(by_name.values()))
    return by_name


def assert_agree(exports):
    pairs = {pair for each in exports for pair in each.items()}
    assert len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})


@pytest.mark.parametrize("format", NUMBERED)
@pytest.mark.parametrize("names", [None, NAMES], ids=["unnamed", "named"])
def test_a_name_keeps_its_number_as_categories_come_and_go(tmp_path, format, names):
    exports = []
    for time, categories in enumerate([[0, 1, 2, 3, 4], [2, 4, 6], [-1, 2, 5, 6, 7]]):
        store = store_of(tmp_path / str(time), categories)
        before = samples.files_below(store)
        for out in (tmp_path / "same", tmp_path / f"new {time}"):
            exports.append(numbers(store, out, format, names, drop=[3]))
            if format == "yolo":
                (label,) = out.glob("labels/*/2.txt")
                knight = exports[-1]["knight" if names else "category 2"]
                assert int(label.read_text().split()[0]) == knight
        assert samples.files_below(store) == before
    assert_agree(exports)


@pytest.mark.parametrize("format", NUMBERED)
def test_an_export_hands_its_numbers_on_when_the_names_change(tmp_path, format, caplog):
    store, out = store_of(tmp_path, range(-1, 6)), tmp_path / "out"
    first = numbers(store, out, format, {2: "knight", 4: "rook"})
    more = numbers(store, out, format, {0: "pawn", 2: "knight", 4: "rook"})
    assert more["pawn"] == first.pop("category 0")
    assert "keep their numbers" not in caplog.text
    later = [
        numbers(store, out, format, {0: "pawn", 1: "rook", 2: "knight", 4: "rook"}, drop=[-1]),
        numbers(store, out, format, {0: "knight", 2: "pawn", 4: "queen"}, drop=[3]),
        numbers(store, out, format, {0: "pawn", 2: "knight", 5: "rook"}),
    ]
    assert_agree([first, more, *later])
    assert "keep their numbers" in caplog.text


def test_the_numbers_outlast_an_export_that_was_cut_short(tmp_path, monkeypatch):
    store, out = store_of(tmp_path, range(3)), tmp_path / "out"
    first = numbers(store, out, "yolo", {2: "knight"})
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_move", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            numbers(store, out, "yolo", {2: "knight", 1: "rook"}, drop=[0])
    assert numbers(store, out, "yolo", {2: "knight"}, drop=[0])["knight"] == first["knight"]


def test_neither_the_least_score_nor_a_mistyped_id_changes_the_classes(tmp_path):
    files = [File("a.jpg", (Thing(1, 0.9), Thing(0, 0.5), Thing(2, 0.4)))]
    store, names = write_store(tmp_path, files), {2: "knight", 999_999_999: "slip"}
    expected = {"uncategorised": 0, "category 0": 1, "category 1": 2, "knight": 3}
    for least in (0, 0.8):
        assert numbers(store, tmp_path / f"at {least}", "yolo", names, min_score=least) == expected
