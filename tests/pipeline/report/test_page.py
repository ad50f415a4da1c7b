from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from findling.pipeline.found import UNCATEGORISED, FileStatus, FoundImage, FoundObject
from findling.pipeline.report import survey
from findling.pipeline.report.page import write_report
from findling.storage_schemas.errors import SourceFileError, UsageError


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("src", "href")}

    def handle_data(self, data):
        self.texts.append(data)


def image(key, *categories, score=0.9):
    mask, embedding = np.ones((2, 2), bool), np.ones(1, np.float32)
    objects = (FoundObject(0, (4, 4, 30, 20), score, each, embedding, mask) for each in categories)
    return FoundImage(0, key, 40, 30, tuple(objects))


def plain(found, at_least):
    return Image.new("RGB", (40, 30), "teal")


def report(folder, images, files=(), load=plain, source="photos"):
    options = {"source": source, "method": "lod", "min_score": 0.5}
    return Page(write_report(lambda: iter(images), iter(files), load, folder, **options))


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_page_counts_and_orders_what_was_found(tmp_path):
    images = [image("a", 0, 1, 1), image("b", 1, *[UNCATEGORISED] * 4), image("c", 2, score=0.4)]
    files = [
        FileStatus("a", "ok", "truncated"),
        FileStatus("b", "ok", ""),
        FileStatus("d.jpg", "failed", "empty file"),
        FileStatus("e.txt", "skipped", "unsupported type"),
    ]
    text = report(tmp_path, images, files).text
    for expected in (
        "8 objects in 3 images",
        "Categories 2 Images with objects 2 Images with none 1 Files skipped 1 Files failed 1",
        "category 1 3 objects in 2 images category 0 1 object in 1 image uncategorised 4 objects",
        "a category 1 × 2 category 0",
        "c no objects",
        "Failed 1 file d.jpg empty file Skipped 1 file e.txt unsupported type",
        "Read, with a note 1 file a truncated",
    ):
        assert expected in text
    assert "Showing" not in text


def test_every_link_is_a_file_of_the_report(tmp_path):
    page = report(tmp_path, [image("a/0.jpg", 0), image("b/0.jpg", 0), image("../0.jpg")])
    links = {link for link in page.links if not link.startswith(("#", "data:"))}
    assert len(links) == 5
    assert links == set(contents(tmp_path)) - {"index.html", ".findling-output"}
    assert "://" not in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_names_stay_text(tmp_path):
    keys = ['"><b>.jpg', "l'església #1 &amp;.JPG", "{{ 7 * 7 }}.png", "</script><b>"]
    files = [FileStatus("<b>1", "failed", "<b>2"), FileStatus("\udcff.jpg", "skipped", "")]
    page = report(tmp_path, [image(key, 0) for key in keys], files, source="<b>3")
    assert "b" not in page.tags
    assert {*keys, "<b>1", "<b>2", "<b>3", "\\udcff.jpg"} <= set(page.texts)


def test_a_lost_source_file_gets_a_placeholder(tmp_path):
    def load(found, at_least):
        if found.key == "gone":
            raise SourceFileError("gone has changed.")
        return plain(found, at_least)

    page = report(tmp_path, [image("gone", 0), image("here", 0)], load=load)
    assert "1 picture could not be drawn. gone has changed." in page.text
    assert len(list((tmp_path / "pictures").iterdir())) == 2


@pytest.mark.parametrize("images", [[], [image("blank")]])
def test_nothing_found_is_still_a_report(images, tmp_path):
    assert "No object scores at least 0.5" in report(tmp_path, images).text


def test_a_big_collection_is_sampled_whatever_its_order(tmp_path, monkeypatch):
    for name, limit in {"IMAGES": 5, "CATEGORIES": 2, "EXAMPLES": 3, "FILES": 4}.items():
        monkeypatch.setattr(survey, f"MAX_{name}", limit)
    images = [image(f"{number}.jpg", number % 7) for number in range(2000)]
    files = [FileStatus(f"{number}.txt", "skipped", "sidecar") for number in range(50)]
    loaded = []

    def load(found, at_least):
        loaded.append(found.key)
        return plain(found, at_least)

    text = report(tmp_path / "one", images, files, load).text
    assert "a sample of 5 of the 2,000 images" in text
    assert "the largest 2 of 7 categories" in text
    assert "50 files, the first 4 shown" in text
    assert len(loaded) == len(set(loaded)) <= 5 + 2 * 3
    report(tmp_path / "other", images[::-1], files[::-1])
    assert contents(tmp_path / "one") == contents(tmp_path / "other")


def test_examples_come_from_every_image_before_any_repeats():
    (category,) = survey.survey_images(
        [image("a", 0, 0), image("b", 0, score=0.6)], 0
    ).shown_categories
    assert [example[2:] for example in category.examples] == [("a", 0), ("b", 0), ("a", 1)]


def test_the_marker_comes_before_anything_is_read(tmp_path):
    def images():
        assert list(contents(tmp_path)) == [".findling-output"]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_report(images, [], plain, tmp_path, source="", method="", min_score=0)
    assert "1 object in 1 image" in report(tmp_path, [image("a", 0)]).text


def test_an_earlier_report_is_replaced_but_not_what_was_added_to_it(tmp_path):
    report(tmp_path, [image("a", 0), image("b", 0)])
    (tmp_path / "notes.txt").write_text("mine")
    report(tmp_path, [image("a")])
    kept = {".findling-output", "index.html", "notes.txt", "pictures/0.jpg"}
    assert set(contents(tmp_path)) == kept


@pytest.mark.parametrize("name", ["index.html", ".findling-output"])
def test_a_foreign_folder_or_a_file_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="not an earlier findling report"):
        report(tmp_path, [image("a", 0)])
    with pytest.raises(UsageError, match="Cannot write the report"):
        report(tmp_path / name, [image("a", 0)])
    assert contents(tmp_path) == {name: b"mine"}
