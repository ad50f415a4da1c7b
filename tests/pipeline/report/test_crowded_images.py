"""Images with over a thousand small objects, whose ids need 64 bits and do not ascend."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import findling
from findling.pipeline.report.sample import Sample
from findling.pipeline.results import results
from findling.pipeline.results.notebook import captioned
from findling.pipeline.snapshot.drawing import category_colour
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject
from findling.storage_schemas.errors import UsageError
from support.browser import chromium, visiting
from support.gallery import press
from support.made_store import File, Thing, write_store

EACH = 1024
BOXES = [(x + 4, y + 4, x + 16, y + 16) for y in range(0, 640, 20) for x in range(0, 640, 20)]
IDS = [rank // 100 * 10**12 + image * 100 + rank % 100 for image in (0, 1) for rank in range(EACH)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    things = tuple(Thing(rank % 9, 0.9 - rank / 4000, box) for rank, box in enumerate(BOXES))
    files = [File("a.jpg", things), File("b.jpg", things)]
    return write_store(tmp_path_factory.mktemp("crowded"), files, size=(640, 640))


def test_every_id_leads_back_to_its_object(store, monkeypatch):
    found, reads, read = findling.open(store), [], results.images_in
    assert found.objects().index.tolist() == IDS
    assert found.objects()["image_id"].tolist() == [0] * EACH + [1] * EACH
    assert found.categories()["images"].tolist() == [2] * 9
    last = found.image("b.jpg").objects[-1]
    assert found.embeddings([last.id])[0] == pytest.approx(last.embedding)
    monkeypatch.setattr(results, "images_in", lambda *given: reads.append(given) or read(*given))
    for number, (x0, y0, _, _) in zip(IDS[::64], BOXES[::64] * 2, strict=True):
        assert found.mask(number)[y0 + 6, x0 + 6]
    assert len(reads) == 2


@pytest.mark.parametrize("absent", [-(10**12), IDS[-1] + 1])
def test_an_id_beyond_an_images_objects_is_refused(store, absent):
    found = findling.open(store)
    for ask in (found.mask, lambda number: found.embeddings([number])):
        with pytest.raises(UsageError, match="no object"):
            ask(absent)


def test_exports_keep_the_ids(store, tmp_path):
    for suffix in ("csv", "json", "parquet"):
        findling.export(store, tmp_path / f"all.{suffix}")
    assert pd.read_csv(tmp_path / "all.csv")["object_id"].tolist() == IDS
    assert pd.read_parquet(tmp_path / "all.parquet")["object_id"].tolist() == IDS
    annotations = json.loads((tmp_path / "all.json").read_text())["annotations"]
    assert [each["object_id"] for each in annotations] == IDS


def test_the_gallery_counts_beyond_a_byte_and_keeps_to_its_budget(store, tmp_path):
    found = findling.open(store)
    assert Sample(found.snapshot, found.duplicate_groups(), 30).accepted.tolist() == [EACH, EACH]
    page = findling.report(store, tmp_path, max_images=50, min_score=0.82).read_text()
    shown = json.loads(re.search('json">(.*?)</script>', page)[1])["objects"]["id"]
    one_image = len(findling.open(store).objects(0.82)) // 2
    assert len(shown) == one_image > 256


def test_small_objects_are_framed_and_never_covered():
    boxes = [(100, 100, 500, 500), (114, 108, 126, 120), (104, 82, 116, 94), (600, 99, 900, 400)]
    objects = [FoundObject(0, box, 1, 3, np.ones(1), None) for box in boxes]
    picture, image = Image.new("RGB", (1000, 600)), FoundImage(0, "a.jpg", 1000, 600, ())
    drawn = captioned(picture, image, objects, Names(), 1000)
    assert drawn.crop(boxes[1]).getcolors() == drawn.crop(boxes[2]).getcolors() == [(144, (0,) * 3)]
    assert drawn.getpixel((103, 90)) == category_colour(3)
    assert drawn.getpixel((601, 90)) == category_colour(3)  # the caption that hides nothing


@pytest.mark.slow
def test_the_viewer_lists_a_page_of_rows_and_opens_any_object(store, tmp_path):
    index = findling.report(store, tmp_path)
    with chromium() as browser, visiting(browser, index) as visit:
        page, rows = visit.page, visit.page.locator(".object-rows > *")
        page.goto(f"{index.as_uri()}#view=images&image=1&object={IDS[-1]}")
        expect(page.locator(".stage g.small")).to_have_count(EACH)
        expect(page.locator(".stage .selected")).to_have_attribute("data-object", str(IDS[-1]))
        expect(rows).to_have_count(24)
        page.get_by_role("button", name="Next rows").click()
        expect(rows).to_have_count(100)

        last = page.locator(".stage g").last.element_handle()
        rows.nth(60).click()
        top = page.locator(".object-rows").evaluate("list => list.scrollTop")
        rows.nth(61).click()
        expect(rows.nth(61)).to_have_attribute("aria-pressed", "true")
        assert 0 < top <= page.locator(".object-rows").evaluate("list => list.scrollTop")
        assert last.evaluate("shape => shape.isConnected")  # choosing redraws no shape
        press(page, "a x")
        expect(page.locator("#tally")).to_have_text("1,024 objects")
        press(page, "u")
        expect(page.locator(".stage g")).to_have_count(EACH)
