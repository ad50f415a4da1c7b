"""Correcting single objects in Chromium, through to what is then exported."""

import pandas as pd
import pytest
from playwright.sync_api import expect

import findling
from findling.pipeline.snapshot.names import read_names
from findling.storage_schemas.fingerprint import hash64
from support import gallery
from support.browser import visiting
from support.gallery import expect_cards, give_name, name, open_image, press, saved
from support.made_store import File, Thing, write_store

pytestmark = pytest.mark.slow

LARGE, SMALL = (20, 20, 100, 90), (110, 10, 150, 50)


def boxes_in(frame, key):
    rows = frame[frame["key"] == key].itertuples()
    return {row.name: pytest.approx((row.x0, row.y0, row.x1, row.y1), abs=0.5) for row in rows}


def test_corrections_reach_the_export_and_the_next_gallery(browser, page, zoo, tmp_path):
    open_image(page, "pair copy.jpg")
    gallery.move_object(page, SMALL, "fish")
    gallery.drag(page, (150, 50), (156, 70))
    gallery.reject_object(page, LARGE)
    press(page, "+")
    gallery.draw_box(page, (30, 40, 60, 70), "cat")
    press(page, "1")
    name(page, 0, "cat")
    page.get_by_label("Name of fish").fill("eel")
    press(page, "Enter")
    expect_cards(page, 10, 6, 3, 1, 2)
    file = saved(page, tmp_path)
    content = hash64((zoo.parent / "source/pair copy.jpg").read_bytes())
    assert {(e.key, e.content) for e in read_names(file).edits} == {("pair copy.jpg", content)}

    findling.export(zoo, tmp_path / "out.csv", names=file)
    frame = pd.read_csv(tmp_path / "out.csv")
    assert boxes_in(frame, "pair copy.jpg") == {"eel": (110, 10, 156, 70), "cat": (30, 40, 60, 70)}
    assert boxes_in(frame, "pair.jpg") == {"cat": LARGE, "category 3": SMALL}
    assert frame["name"].value_counts().tolist() == [10, 6, 3, 2, 1]
    with visiting(browser, findling.report(zoo, tmp_path / "again", names=file)) as again:
        expect_cards(again.page, 10, 6, 3, 1, 2)
        expect(again.page.locator("#saved")).to_be_empty()
        again.page.get_by_role("link", name="1 rejected").click()
        press(again.page, "a x 1")
        expect_cards(again.page, 10, 7, 3, 1, 2)

    for _ in range(6):
        page.get_by_role("button", name="Undo").click()
    expect_cards(page, 10, 6, 4, 2)
    press(page, "Control+y r r r r r")
    (tmp_path / "redone").mkdir()
    assert set(read_names(saved(page, tmp_path / "redone")).edits) == set(read_names(file).edits)


def test_many_are_selected_by_pointer_and_survive_a_reload_and_a_drop(page):
    page.get_by_role("link", name="10 objects").click()
    tiles = page.locator(".tile")
    tiles.nth(1).locator(".tick").click()
    tiles.nth(4).click(modifiers=["Shift"])
    tiles.nth(2).click()
    expect(page.locator("#selection output")).to_have_text("3 selected")
    page.get_by_role("button", name="Move to…").click()
    page.locator("#picker button", has_text="category 3").click()
    expect(tiles).to_have_count(7)
    open_image(page, "birds.jpg")
    page.keyboard.down("Shift")
    gallery.drag(page, (5, 5), (155, 110))
    page.keyboard.up("Shift")
    page.get_by_role("toolbar").get_by_role("button", name="Reject").click()
    press(page, "1")
    page.reload()
    expect_cards(page, 7, 6, 5, 2)
    page.get_by_role("button", name="Drop category 3").click()
    expect(page.locator("#toast")).to_contain_text("but for 3 objects that you corrected")
    expect_cards(page, 7, 6, 3, 2)


def test_corrections_by_keyboard_alone(page, tmp_path):
    press(page, "ArrowDown Enter ArrowDown Space Shift+ArrowRight x c ArrowRight g")
    give_name(page, "wolf")
    expect(page.locator(".caption").first).to_have_text("yours")
    press(page, "Enter")
    key = page.locator("h1").text_content()
    press(page, "e ArrowRight ArrowRight Shift+ArrowDown Enter e ArrowLeft Escape")
    press(page, "w Enter ArrowUp Enter")
    give_name(page, "wolf")
    edits = read_names(saved(page, tmp_path)).edits
    assert [(e.was, e.box, e.name) for e in edits[:5]] == [
        *[(LARGE, None, "category 7")] * 2,
        (LARGE, LARGE, "category 7"),
        (LARGE, LARGE, "wolf"),
        (LARGE, (22, 20, 102, 91), "category 7"),
    ]
    assert (edits[5].key, edits[5].was, edits[5].name) == (key, None, "wolf")
    press(page, "x")
    expect(page.locator(".stage g")).to_have_count(1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Category 0 has three kinds, one of which is like category 1. One score is in doubt."""
    kinds = [5] * 9 + [6] * 6 + [1]
    files = [File(f"{n}.jpg", (Thing(0, looks_like=kind),)) for n, kind in enumerate(kinds)]
    files += [File(f"one{n}.jpg", (Thing(1, 0.9 if n else 0.31),)) for n in range(8)]
    files += [File("weak.jpg", (Thing(0, 0.01, looks_like=9),) * 20)]
    folder = tmp_path_factory.mktemp("mixed")
    return findling.report(write_store(folder, files), folder / "report")


def test_a_category_splits_into_its_kinds(browser, mixed, tmp_path):
    with visiting(browser, mixed) as visit:
        page = visit.page
        page.get_by_role("button", name="Split category 0").click()
        expect(page.locator(".part .quiet")).to_have_text(["10 objects", "6 objects"])
        page.get_by_label("Groups").select_option("3 groups")
        expect(page.locator(".part .quiet")).to_have_text(["9 objects", "6 objects", "1 object"])
        press(page, "n c a t Enter d o g Enter Escape 1")
        expect_cards(page, 9, 8, 6, 1)
        moved = {edit.key: edit.name for edit in read_names(saved(page, tmp_path)).edits}
        assert moved == {f"{n}.jpg": "cat" if n < 9 else "dog" for n in range(15)}


def test_review_puts_the_doubtful_first_and_then_leaves_them_out(browser, mixed):
    with visiting(browser, mixed) as visit:
        page, tiles = visit.page, visit.page.locator(".tile")
        press(page, "q")
        expect(tiles.nth(0)).to_have_attribute("title", "category 0, score 0.89, 15.jpg")
        expect(tiles.nth(0)).to_contain_text("or category 1?")
        expect(tiles.nth(1)).to_have_attribute("title", "category 1, score 0.31, one0.jpg")
        press(page, "ArrowDown c")
        expect(tiles.nth(0)).to_contain_text("done")
        page.get_by_role("button", name="Next batch").click()
        expect(tiles.nth(0)).to_have_attribute("title", "category 1, score 0.31, one0.jpg")
        page.get_by_label("Review").select_option("Images")
        expect(page.locator(".image-tile .path").first).to_have_text("one0.jpg")


def test_weak_candidates_do_not_decide_what_is_typical(browser, mixed):
    with visiting(browser, mixed) as visit:
        visit.page.get_by_role("link", name="16 objects").click()
        visit.page.get_by_label("Least score").fill("0")
        visit.page.get_by_label("Order").select_option("Most typical first")
        expect(visit.page.locator(".caption").first).to_have_text("0.89")


def test_a_store_that_has_learnt_the_file_shows_no_doubles(browser, tmp_path):
    store = write_store(
        tmp_path, [File("a", (Thing(0, 1, SMALL), Thing(0, 1, (0, 0, 9, 9)), Thing(0)))]
    )
    (names := tmp_path / "names.json").write_text(
        f"""{{"objects": [{{"key": "a", "was": {list(LARGE)}, "box": {list(SMALL)}, "name": "cat"}},
        {{"key": "a", "was": null, "box": [0, 0, 9, 9], "name": "cat"}}]}}"""
    )
    with visiting(browser, findling.report(store, tmp_path / "report", names=names)) as visit:
        expect_cards(visit.page, 2)
    assert findling.open(store, names=names).objects()["name"].tolist() == ["cat"] * 2
