"""The "objects" of a names file, as exports, tables and search apply them."""

import json

import pandas as pd
import pytest

import findling
from findling.pipeline.snapshot.names import Edit, read_names
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.fingerprint import hash64
from support.made_store import File, Thing, write_store

A, B, C = (10, 10, 50, 50), (60, 10, 100, 50), (110, 10, 150, 50)
WIDER, DRAWN = (60, 10, 108, 70), (10, 70, 40, 110)
THINGS = (Thing(0, 0.9, A), Thing(0, 0.8, B), Thing(1, 0.1, C))
EDITS = [
    {"key": "a.jpg", "was": A, "box": None, "name": "dog"},
    {"key": "a.jpg", "was": B, "box": WIDER, "name": "cat"},
    {"key": "a.jpg", "was": C, "box": C, "name": "dog"},
    {"key": "blank.jpg", "was": None, "box": DRAWN, "name": "cat"},
]
WANTED = [
    ("a.jpg", "cat", WIDER),
    ("a.jpg", "dog", C),
    ("b.jpg", "dog", A),
    ("b.jpg", "dog", B),
    ("blank.jpg", "cat", DRAWN),
]


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path, [File("a.jpg", THINGS), File("b.jpg", THINGS), File("blank.jpg")])


def names_file(folder, edits=EDITS):
    content = {"names": {"0": "dog"}, "drop": [1], "objects": edits}
    (folder / "names.json").write_text(json.dumps(content))
    return folder / "names.json"


def listed(frame):
    return sorted((r.key, r.name, (r.x0, r.y0, r.x1, r.y1)) for r in frame.itertuples())


def test_objects_are_rejected_adjusted_moved_and_drawn(store, tmp_path):
    found = findling.open(store, names=names_file(tmp_path))
    assert listed(found.objects()) == WANTED
    assert found.objects().index.tolist() == [1, 2, 100, 101, 200]
    assert dict(found.categories()[["name", "objects"]].values) == {"dog": 3, "cat": 2}
    assert [each.box_mask is None for each in found.image("a.jpg").objects] == [True, False]
    assert found.mask(200).sum() == 30 * 40
    assert found.embeddings([2]) == pytest.approx(findling.open(store).embeddings([2]))
    assert {match.id for match in found.search("b.jpg")} == {1, 2, 100, 101, 200}
    assert len(found.objects(1)) == 3


def test_every_export_applies_them(store, tmp_path):
    names = names_file(tmp_path)
    for suffix in ("csv", "parquet", "json"):
        findling.export(store, tmp_path / f"out.{suffix}", names=names)
    assert listed(pd.read_csv(tmp_path / "out.csv")) == WANTED
    assert listed(pd.read_parquet(tmp_path / "out.parquet")) == WANTED
    coco = json.loads((tmp_path / "out.json").read_text())
    assert ([c["name"] for c in coco["categories"]], len(coco["annotations"])) == (
        ["dog", "cat"],
        5,
    )
    for format in ("yolo", "voc", "crops"):
        findling.export(store, tmp_path / format, format=format, names=names)
    assert sum(len(f.read_text().splitlines()) for f in tmp_path.glob("yolo/labels/*/*.txt")) == 5
    assert sum(f.read_text().count("<object>") for f in tmp_path.glob("voc/**/*.xml")) == 5
    assert sorted(f.parent.name for f in tmp_path.glob("crops/*/*")) == ["cat"] * 2 + ["dog"] * 3


def test_a_store_that_has_learnt_them_gets_no_doubles(tmp_path):
    taught = (Thing(2, 1, WIDER), Thing(0, 1, C), Thing(0, 0.5, B))
    files = [File("a.jpg", taught), File("b.jpg", THINGS), File("blank.jpg", (Thing(2, 1, DRAWN),))]
    found = findling.open(write_store(tmp_path, files), names=names_file(tmp_path, EDITS * 2))
    assert listed(found.objects()) == WANTED


def test_a_new_name_may_look_like_the_next_categorys(store, tmp_path):
    edits = [EDITS[1], EDITS[3] | {"name": "category 2"}]
    found = findling.open(store, names=names_file(tmp_path, edits))
    assert found.objects(1)["name"].tolist() == ["cat", "category 2"]


def test_a_rejection_does_not_take_a_neighbour(store, tmp_path):
    edits = [{"key": "a.jpg", "was": (10, 10, 50, 35), "box": None}]
    assert len(findling.open(store, names=names_file(tmp_path, edits)).objects()) == 4


def test_images_are_found_by_content_before_key(store, tmp_path, caplog):
    content = f"{hash64((tmp_path / 'source/b.jpg').read_bytes()):016x}"
    edits = [EDITS[0] | {"content": content}, EDITS[3] | {"key": "gone.jpg"}]
    found = findling.open(store, names=names_file(tmp_path, edits))
    assert found.objects().index.tolist() == [0, 1, 101]
    assert "such as gone.jpg" in caplog.text
    assert read_names(tmp_path / "names.json").edits[0] == Edit(
        "a.jpg", int(content, 16), A, None, "dog"
    )


@pytest.mark.parametrize(
    "change",
    [
        {"box": [5, 5, 5, 9]},
        {"box": [0, 0, float("nan"), 9]},
        {"was": "1,2,3,4"},
        {"name": " "},
        {"was": None, "box": None},
        {"content": "xyz"},
        {"key": 3},
        {"bbox": []},
    ],
)
def test_a_wrong_entry_is_named(change, tmp_path):
    with pytest.raises(UsageError, match="entry 2 of"):
        read_names(names_file(tmp_path, [EDITS[0], EDITS[1] | change]))
