"""In Chromium: a slip of the hand loses nothing, and the page keeps the reader's place."""

import pytest
from playwright.sync_api import expect

from support import gallery
from support.browser import visiting
from support.gallery import expect_cards, load, name, open_image, press, view

pytestmark = pytest.mark.slow


def name_box(page, category):
    return page.get_by_label(f"Name of category {category}", exact=True)


def chosen(page):
    return page.locator(".object-rows [aria-pressed=true]")


def slowly_double_click(page, target):
    """The page is redrawn between the clicks, as it is for a real hand."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.evaluate("new Promise(done => setTimeout(() => requestAnimationFrame(done), 50))")


def test_a_double_click_acts_once(page):
    slowly_double_click(page, page.get_by_role("button", name="Drop category 7"))
    expect_cards(page, 6, 4, 2)
    page.get_by_role("link", name="6 objects").click()
    last = page.locator(".tile").last  # the similar objects then lie under it
    key = last.get_attribute("title").split(", ")[-1]
    page.set_viewport_size({"width": 1280, "height": 1000})
    slowly_double_click(page, last)
    expect(page.locator("h1")).to_have_text(key)
    page.locator(".similar .tile").first.dispatch_event("click", {"detail": 2})
    expect(page.locator("h1")).to_have_text(key)


def test_loading_asks_before_it_replaces_unsaved_names(page):
    name(page, 7, "dog")
    for answer, seven, zero in (
        ("Cancel", "dog", ""),
        ("Add", "dog", "cat"),
        ("Replace", "", "cat"),
    ):
        gallery.choose_file(page, '{"names": {"0": "cat"}}')
        page.locator("#unsaved").get_by_role("button", name=answer).click()
        expect(page.locator("#file")).to_have_value("")
        expect(name_box(page, 7)).to_have_value(seven)
        expect(name_box(page, 0)).to_have_value(zero)


def test_a_wrong_file_is_explained(page):
    assert "it is not JSON. Choose a names.json" in load(page, "7,dog")
    assert "it is not UTF-8 text. Choose" in load(page, b"\xff\xd8\xff")


def test_undo_says_what_it_did_and_leaves_another_tabs_names(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    name(page, 7, "dog")
    expect(name_box(tab, 7)).to_have_value("dog")
    name(tab, 0, "cat")
    expect(name_box(page, 0)).to_have_value("cat")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#toast")).to_have_text("Undone: Named “category 7” “dog”.")
    expect(name_box(tab, 7)).to_have_value("")
    expect(name_box(tab, 0)).to_have_value("cat")
    page.get_by_role("button", name="Redo").click()
    expect(page.locator("#toast")).to_contain_text("Redone: Named")


def test_enter_advances_on_a_categorys_own_page(page):
    page.get_by_role("link", name="10 objects").click()
    press(page, "n")
    page.keyboard.type("cat\ndog\neel\nodd\nd")
    press(page, "Escape 1")
    expect_cards(page, 10, 6, 4, 2)
    names = page.locator(".name-box").evaluate_all("all => all.map(box => box.value)")
    assert names == ["cat", "dog", "eel", "odd"]


def test_next_keeps_its_place_after_a_drop_or_a_merge(page):
    page.get_by_role("link", name="6 objects").click()
    press(page, "d")
    page.get_by_role("link", name="Next").click()
    expect(name_box(page, 3)).to_be_visible()
    press(page, "m 7 Enter")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_label("Name of uncategorised")).to_be_visible()


def test_the_save_message_and_the_progress_follow_the_slider(page):
    name(page, 7, "dog")
    page.get_by_label("Least score").fill("0.85")
    expect(page.locator("#progress")).to_have_text("1 of 3")
    expect(page.locator(".notice").first).to_contain_text("hides 2 categories, of which 2 still")
    page.get_by_role("button", name="Save names.json").click()
    export, teach = page.locator("#toast code").all_inner_texts()
    assert export.endswith("store dataset --names names.json --format yolo --min-score 0.85")
    assert teach.startswith("findling teach /")
    assert teach.endswith("store --labels names.json")


@pytest.mark.parametrize("category", [7, 0])
def test_separating_gives_each_its_own_name_back(page, category):
    name(page, 7, "dog")
    name(page, 0, "cat")
    page.get_by_role("button", name="Merge cat", exact=True).click()
    gallery.give_name(page, "dog")
    page.reload()
    page.get_by_role("button", name=f"Separate category {category}").click()
    expect(name_box(page, 7)).to_have_value("dog")
    expect(name_box(page, 0)).to_have_value("cat")


def test_dropped_and_weak_objects_can_be_seen_and_linked_to(page):
    page.get_by_role("button", name="Drop category 0").click()
    page.locator('.dropped .tile[title$="cat0.jpg"]').click()
    expect(chosen(page)).to_contain_text("Its category is dropped")
    expect(page.locator(".stage g.selected.left-out")).to_have_count(1)
    press(page, "h j")
    page.reload()
    expect(chosen(page)).to_contain_text("Under the least score")


def test_the_viewer_zooms_and_pans(page):
    open_image(page, "pair.jpg")
    before = gallery.on_screen(page, 130, 30)
    page.mouse.move(*before)
    page.mouse.wheel(0, -300)
    page.wait_for_function("document.querySelector('.backdrop').offsetWidth > 1000")
    assert gallery.on_screen(page, 130, 30) == pytest.approx(before, abs=2)
    gallery.drag(page, (130, 30), (135, 35))
    assert gallery.on_screen(page, 125, 25) == pytest.approx(before, abs=3)
    press(page, "0")
    assert gallery.on_screen(page, 130, 30) == pytest.approx(before, abs=2)


def test_the_chosen_object_is_in_the_address(page):
    open_image(page, "pair.jpg")
    press(page, "j")
    page.locator(".similar .tile").first.click()
    page.go_back()
    expect(page.locator("h1")).to_have_text("pair.jpg")
    expect(chosen(page)).to_contain_text("category 3")
    page.reload()
    expect(chosen(page)).to_contain_text("category 3")


def test_the_filter_finds_copied_paths_and_no_placeholders(page, zoo):
    view(page, "Images")
    for query, keys in (
        ("3", ["cat3.jpg"]),
        (f"{zoo.parent}/source/pair.jpg", ["pair.jpg"]),
        ("category 3", ["birds.jpg", "pair copy.jpg", "pair.jpg"]),
    ):
        page.get_by_label("Filter by path or name").fill(query)
        expect(page.locator(".image-tile .path")).to_have_text(keys)


def test_previous_and_next_stay_in_the_readers_list(page):
    page.get_by_role("link", name="6 objects").click()
    page.locator(".tile").nth(4).click()
    page.get_by_label("Least score").fill("0.75")
    position = page.locator(".position")
    expect(position).to_have_text("5 of 6 in category 0")
    page.locator(".similar .tile").first.click()
    expect(position).to_have_text("Came from 5 of 6 in category 0")
    page.get_by_role("button", name="Next").click()
    expect(position).to_have_text("6 of 6 in category 0")
    expect(page.locator("h1")).to_have_text("pair.jpg")


def test_a_narrow_window_shows_the_picture_and_the_maps_selection(browser, index):
    with visiting(browser, index, viewport={"width": 400, "height": 700}) as visit:
        page = visit.page
        open_image(page, "pair.jpg")
        expect(page.locator(".stage img")).to_be_in_viewport(ratio=0.99)
        press(page, "2")
        for keys, is_on_the_right in (("ArrowLeft " * 12, True), ("ArrowRight " * 20, False)):
            press(page, keys)
            page.evaluate("new Promise(requestAnimationFrame)")
            preview = page.locator(".preview").bounding_box()
            assert preview["x"] > 220 if is_on_the_right else preview["x"] + preview["width"] < 180


def test_figures_say_what_they_are(page):
    expect(page.get_by_label("Least score")).to_have_accessible_description(
        "How sure findling must be of an object. Lower shows more, and more mistakes."
    )
    expect(page.locator("nav a", has_text="Files").locator("small")).to_have_text("2 not read")
    view(page, "Rare objects")
    expect(page.locator(".lead")).to_contain_text("mean likeness to the three nearest")
    expect(page.locator(".caption").first).to_contain_text("mean")
