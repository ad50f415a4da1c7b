"""What `report` writes. test_browser.py tests what a reader then sees."""

import json
import re
import shutil

import numpy as np
import pytest

import findling
from findling.pipeline.report import pictures, sample
from findling.pipeline.report.embeddings import tsne_layout
from findling.pipeline.report.sample import level_of
from findling.storage_schemas.errors import SourceFileError, UsageError
from findling.storage_schemas.schemas.encodings import l2_normalise
from support.made_store import File, Thing, crowd, write_store


def data_of(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def sizes(data, level):
    return {
        row["id"]: sum(n for at, n in zip(row["levels"], row["counts"], strict=True) if at >= level)
        for row in data["categories"]
    }


@pytest.fixture
def pair(tmp_path):
    return write_store(tmp_path, [File("a.jpg", (Thing(0),)), File("b.jpg", (Thing(0),))])


def test_the_page_holds_what_the_store_does(zoo, tmp_path):
    data = data_of(findling.report(zoo, tmp_path))
    assert list(sizes(data, 30).items()) == [(7, 10), (0, 6), (3, 4), (-1, 2)]
    images = list(findling.open(zoo).images())
    assert data["images"]["key"] == sorted(image.key for image in images)
    columns = [data["objects"][name] for name in ("id", "imageIndex", "category", "box")]
    assert {
        (number, data["images"]["key"][index_of_image], category, *box)
        for number, index_of_image, category, box in zip(*columns, strict=True)
    } == {(o.id, image.key, o.category, *o.box) for image in images for o in image.objects}
    assert data["files"]["failed"] == {"count": 1, "first": [["<i>broken.jpg", "<i>empty file"]]}
    rarest = data["objects"]["imageIndex"][data["objects"]["id"].index(data["rare"][0][0])]
    assert data["images"]["key"][rarest] == "odd.jpg"


def test_a_step_of_the_slider_keeps_what_that_least_score_does():
    scores = np.arange(1001, dtype=np.float32) / 1000
    for level in range(101):
        kept = [score >= float(f"{level / 100:.2f}") for score in scores.tolist()]
        assert (level_of(scores) >= level).tolist() == kept


def test_a_near_duplicate_does_not_make_an_object_common(tmp_path):
    files = [File(f"{n}.jpg", (Thing(0),)) for n in range(16)]
    files += [File(f"odd{n}.jpg", (Thing(1),), copy_of="odd") for n in range(4)]
    data = data_of(findling.report(write_store(tmp_path, files), tmp_path / "report"))
    assert sorted(number for number, _ in data["rare"]) == [1600, 1700, 1800, 1900]


def test_a_sample_serves_every_view_and_the_counts_stay_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("findling.pipeline.report.sample.SAMPLED_UNITS", 2)
    monkeypatch.setattr(sample, "MIN_OBJECT_BUDGET", 0)
    files = [
        File(f"{n}.jpg", (Thing(n % 3, 0.8), Thing(0, 0.2), Thing(0, 0.1))) for n in range(500)
    ]
    files[200] = File("only of its category.jpg", (Thing(9),))
    files[7] = File("odd.jpg", (Thing(0, 0.4, looks_like=60),))
    files[300] = File("copy.jpg", copy_of="140.jpg")
    page = findling.report(write_store(tmp_path, files), tmp_path / "report", max_images=20)
    data = data_of(page)
    keys = data["images"]["key"]
    assert len(keys) == len(list(page.parent.glob("pictures/*.jpg"))) == 20
    assert {"only of its category.jpg", "odd.jpg", "copy.jpg", "140.jpg"} <= set(keys)
    assert sum(128 <= image < 384 for image in data["images"]["id"]) == 3  # the unsampled units
    assert (data["imageCount"], sum(sizes(data, 0).values())) == (500, 497 * 3 + 2)
    assert 10 < data["floor"] <= min(data["objects"]["level"]) == 20


def test_a_large_picture_has_every_cut_out_and_a_sharper_copy_to_zoom_into(tmp_path):
    files = [File("a.jpg", (Thing(0), Thing(0, 0.8)))]
    for size, more in ((160, 120), set()), ((1600, 100), {"1.webp", "zoomed-0.jpg"}):
        page = findling.report(write_store(tmp_path, files, size=size), tmp_path / "report")
        assert set(contents(page.parent / "pictures")) == {"0.jpg", "0.webp", "details.js", *more}


def test_corrected_images_are_always_in_the_sample(tmp_path):
    store = write_store(tmp_path, [File(f"{n}.jpg", (Thing(0),)) for n in range(9)])
    edit = {"key": "7.jpg", "box": [0, 0, 9, 9], "name": "cat"}
    (names := tmp_path / "names.json").write_text(json.dumps({"objects": [edit]}))
    page = findling.report(store, tmp_path / "report", names=names, max_images=1)
    assert data_of(page)["images"]["key"] == ["7.jpg"]


def test_a_folder_that_the_finder_has_shown_is_still_empty(pair, tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/.DS_Store").write_bytes(b"\0")
    assert findling.report(pair, tmp_path / "report").exists()


def test_crowded_images_count_as_several(tmp_path):
    store = write_store(tmp_path, crowd(10, 25, 2, mask=None))
    data = data_of(findling.report(store, tmp_path / "report", max_images=10))
    assert (len(data["images"]["id"]), len(data["objects"]["id"])) == (2, 50)


def test_the_map_keeps_like_with_like(monkeypatch):
    monkeypatch.setattr("findling.pipeline.report.embeddings.MAX_ANCHORS", 60)
    random, kinds = np.random.default_rng(0), np.arange(200) % 4
    embeddings = l2_normalise(random.normal(size=(4, 32))[kinds] + random.normal(0, 0.4, (200, 32)))
    places = tsne_layout(embeddings, 200)
    distances = np.linalg.norm(places[:, None] - places, axis=2) + np.eye(200) * 9
    assert (kinds[distances.argmin(axis=1)] == kinds).all()
    assert (places.min(), places.max()) == (0, 1)
    assert np.isfinite(tsne_layout(np.zeros((6, 8), np.float32), 6)).all()


def test_a_lost_source_file_leaves_the_rest(pair, tmp_path, caplog):
    (tmp_path / "source/a.jpg").unlink()
    page = findling.report(pair, tmp_path / "report")
    assert [bool(problem) for problem in data_of(page)["images"]["problem"]] == [True, False]
    assert "1 of 2 images have no picture" in caplog.text
    assert set(contents(page.parent / "pictures")) == {"1.jpg", "100.webp", "details.js"}


def test_a_lost_source_does_not_cost_the_earlier_report(pair, tmp_path):
    findling.report(pair, tmp_path / "report")
    before = contents(tmp_path / "report")
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(SourceFileError, match="earlier report is kept"):
        findling.report(pair, tmp_path / "report")
    assert contents(tmp_path / "report") == before
    assert all(data_of(findling.report(pair, tmp_path / "new"))["images"]["problem"])


def test_a_silent_source_is_not_waited_for_again_and_again(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_FAILED_SECONDS", 0)
    monkeypatch.setattr(pictures, "_MAX_THREADS", 1)
    (tmp_path / "source/a.jpg").unlink()
    problems = data_of(findling.report(pair, tmp_path / "report"))["images"]["problem"]
    assert "stopped answering" in problems[1]


def test_an_earlier_report_is_replaced_but_not_what_was_added_to_it(pair, tmp_path):
    folder = findling.report(pair, tmp_path / "report").parent
    for name in ("names.json", "pictures/mine.jpg"):
        (folder / name).write_text("mine")
    findling.report(pair, folder, max_images=1)
    own = {".findling-output", "index.html", "pictures/details.js", "pictures/0.jpg"}
    assert set(contents(folder)) == {*own, "pictures/0.webp", "names.json", "pictures/mine.jpg"}


@pytest.mark.parametrize("name", ["index.html", ".findling-output"])
def test_a_foreign_folder_or_a_file_is_left_alone(name, zoo, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="not an earlier findling report"):
        findling.report(zoo, tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        findling.report(zoo, tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("options", [{"max_images": 0}, {"names": "absent.json"}, {"min_score": 2}])
def test_bad_options_are_refused_before_anything_is_written(options, zoo, tmp_path):
    with pytest.raises(UsageError):
        findling.report(zoo, tmp_path / "report", **options)
    assert not (tmp_path / "report").exists()
