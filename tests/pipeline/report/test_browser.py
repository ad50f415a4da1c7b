"""The gallery in Chromium, from file://. Every visit fails on an error or an outside request."""

import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import findling
from findling.pipeline.snapshot.names import read_names
from findling.storage_schemas.errors import UsageError
from support.browser import visiting
from support.gallery import expect_cards, load, name, press, saved, view
from support.made_store import SIZE, File, Thing, crowd, write_store

pytestmark = pytest.mark.slow


def test_browsing_from_a_category_to_an_image_and_its_likes(page, zoo):
    expect(page.locator("h1")).to_have_text("22 objects in 20 images")
    expect_cards(page, 10, 6, 4, 2)
    page.get_by_role("link", name="6 objects").click()
    expect(page.locator(".caption")).to_have_text(["0.80"] * 4 + ["0.69"] * 2)
    page.locator('.tile[title$=" pair.jpg"]').click()
    expect(page.locator(".source")).to_contain_text(f"{zoo.parent}/source/pair.jpg")
    expect(page.locator(".source")).to_contain_text("160 × 120 pixels · truncated")
    expect(page.locator(".stage path")).to_have_count(2)
    expect(page.locator(".image-tile .path")).to_have_text(["pair copy.jpg"])
    expect(page.locator(".stage img")).to_have_js_property("naturalWidth", SIZE[0])

    stage = page.locator(".stage img").bounding_box()
    scale = min(stage["width"] / SIZE[0], stage["height"] / SIZE[1])
    left = stage["x"] + (stage["width"] - scale * SIZE[0]) / 2
    top = stage["y"] + (stage["height"] - scale * SIZE[1]) / 2
    for part in ("rect:not(.rim)", "path"):
        drawn = page.locator(f".stage .selected {part}").bounding_box()
        edges = [drawn["x"] - left, drawn["y"] - top, drawn["width"], drawn["height"]]
        assert [edge / scale for edge in edges] == pytest.approx([20, 20, 80, 70], abs=6)

    page.mouse.click(left + 130 * scale, top + 30 * scale)
    expect(page.locator(".object-rows [aria-pressed=true]")).to_contain_text("category 3")
    page.locator(".similar .tile").first.click()
    expect(page.locator("h1")).not_to_have_text("pair.jpg")
    expect(page.locator(".object-rows [aria-pressed=true]")).to_contain_text("category 3")
    page.go_back()
    page.reload()
    expect(page.locator("h1")).to_have_text("pair.jpg")


def test_the_other_views(page):
    view(page, "Rare objects")
    expect(page.locator(".tile").first).to_have_attribute(
        "title", "uncategorised, score 0.50, odd.jpg"
    )
    view(page, "Near-duplicates")
    expect(page.locator(".duplicates .path")).to_have_text(["pair copy.jpg", "pair.jpg"])
    view(page, "Files")
    rows = ["<i>broken.jpg<i>empty file", "tiny.jpgtoo small", "pair.jpgtruncated"]
    expect(page.locator("tr")).to_have_text(rows)
    view(page, "Images")
    page.get_by_label("Show").select_option("With no object")
    expect(page.locator(".image-tile .path")).to_have_text(["blank.jpg"])
    page.get_by_label("Show").select_option("All images")
    page.get_by_label("Filter by path or name").press_sequentially("ESGLESIA")
    expect(page.locator(".image-tile")).to_have_count(1)


def test_the_map_by_keyboard_and_by_pointer(page):
    press(page, "2 ArrowRight")
    press(page, "+ + + ArrowLeft Enter")
    opened = page.locator("h1.key").text_content()
    press(page, "Escape")
    expect(page.locator("canvas")).to_be_focused()
    expect(page.locator(".preview .path")).to_have_text(opened)
    press(page, "0")
    page.get_by_label("Least score").fill("0")
    data = json.loads(page.locator("#data").text_content())
    (x, y), key = (
        data["objects"]["place"][0],
        data["images"]["key"][data["objects"]["imageIndex"][0]],
    )
    canvas = page.locator("canvas").bounding_box()
    place = {"x": 70 + x * (canvas["width"] - 140), "y": 70 + y * (canvas["height"] - 140)}
    page.locator("canvas").click(position=place)
    expect(page.locator("h1")).to_have_text(key)


def test_the_slider_moves_every_view_and_survives_a_reload(page, zoo):
    scores = [found.score for image in findling.open(zoo).images() for found in image.objects]
    for least in (0.7, 0.2, 0.55):
        page.get_by_label("Least score").fill(str(least))
        count = sum(score >= least for score in scores)
        expect(page.locator("h1")).to_have_text(f"{count} objects in 20 images")
    view(page, "Images")
    expect(page.locator(".scene g")).to_have_count(count)
    page.reload()
    expect(page.locator(".scene g")).to_have_count(count)
    page.get_by_label("Least score").press("End")
    view(page, "Map")
    expect(page.locator(".nothing")).to_contain_text("No object scores at least 1.00")
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#tally")).to_have_text("22 objects")


def test_names_are_saved_survive_a_reload_and_come_back(browser, page, index, zoo, tmp_path):
    name(page, 7, " dog ")
    name(page, 3, "dog")
    expect_cards(page, 14, 6, 2)
    page.get_by_label("Name of category 0").fill("cat")  # and straight on to a click, no Enter
    page.get_by_role("button", name="Drop uncategorised").click()
    page.reload()
    expect_cards(page, 14, 6)
    expect(page.locator("#saved")).to_contain_text("not saved yet")
    file = saved(page, tmp_path)
    expect(page.locator("#saved")).to_be_empty()
    wanted = {"names": {"0": "cat", "3": "dog", "7": "dog"}, "drop": [-1], "revision": f"{1:012x}"}
    assert json.loads(file.read_text()) == wanted

    with visiting(browser, index) as elsewhere:
        expect_cards(elsewhere.page, 10, 6, 4, 2)
        assert load(elsewhere.page, file.read_text()) == "Loaded n.json."
        expect_cards(elsewhere.page, 14, 6)
    with visiting(browser, findling.report(zoo, tmp_path / "again", names=file)) as again:
        expect_cards(again.page, 14, 6)
        again.page.get_by_role("button", name="Separate category 7").click()
        again.page.get_by_role("button", name="Restore").click()
        expect_cards(again.page, 10, 6, 4, 2)


def test_names_follow_to_another_tab_and_a_grown_store_but_not_a_new_one(browser, tmp_path):
    def report(*revisions):
        store = write_store(tmp_path, [File("a", (Thing(7),))], revisions=revisions)
        return findling.report(store, tmp_path / "report")

    with visiting(browser, report(1)) as visit:
        page, tab = visit.page, visit.page.context.new_page()
        box = page.get_by_label("Name of category 7")
        tab.goto(page.url)
        name(tab, 7, "dog")
        expect(box).to_have_value("dog")
        file = saved(tab, tmp_path)
        report(1, 2)
        page.reload()
        expect(box).to_have_value("dog")
        assert "has changed since" in load(page, file.read_text())
        report(3)
        page.reload()
        assert "another store" in load(page, file.read_text())
        expect(box).to_have_value("")


def test_everything_by_keyboard_alone(page, tmp_path):
    press(page, "n d o g Enter m u d Escape m")
    page.keyboard.type("category 3")
    press(page, "Enter")
    expect_cards(page, 10, 10, 2)
    press(page, "ArrowRight ArrowRight d")
    expect_cards(page, 10, 10)
    press(page, "u u")
    expect_cards(page, 10, 6, 4, 2)
    press(page, "r")
    with page.expect_download() as download:
        press(page, "s")
    names = read_names(download.value.path())
    assert (names.name(7), names.merged(0), names.merged(3), names.drop) == ("dog", 0, 0, set())

    press(page, "3 / c a t 2 Backspace Escape / Control+a p a i r Enter ArrowDown Enter")
    expect(page.locator("h1")).to_have_text("pair copy.jpg")
    press(page, "ArrowRight j v")
    expect(page.locator("h1")).to_have_text("pair.jpg")
    expect(page.locator(".object-rows [aria-pressed=true]")).to_contain_text("0.40")
    expect(page.locator(".stage path")).to_have_count(0)
    press(page, "] " * 11)
    expect(page.locator(".stage g:not(.left-out)")).to_have_count(1)
    expect(page.locator(".stage g.selected.left-out")).to_have_count(1)
    press(page, "Escape")
    expect(page.locator(".image-tile").nth(1)).to_be_focused()
    press(page, "?")
    expect(page.get_by_role("dialog", name="Keyboard")).to_be_visible()


def test_masks_can_be_hidden_before_they_have_loaded(page):
    page.evaluate("""() => {  // in one task, so that nothing can load in between
        document.querySelector(".tile").click();
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "v", bubbles: true}));
    }""")
    expect(page.get_by_role("button", name="Masks")).to_have_attribute("aria-pressed", "false")
    expect(page.locator(".similar .tile").first).to_be_visible()
    expect(page.locator(".stage path")).to_have_count(0)
    press(page, "v")
    expect(page.locator(".stage .selected path")).to_have_count(1)


def test_the_theme_follows_the_system_until_it_is_chosen(browser, index):
    with visiting(browser, index, color_scheme="dark") as visit:
        expect(visit.page.locator("html")).to_have_css("background-color", "rgb(17, 19, 21)")
        press(visit.page, "t")
        visit.page.reload()
        expect(visit.page.locator("html")).to_have_css("background-color", "rgb(247, 247, 244)")


def test_awkward_names_stay_distinct_and_stay_text(page, awkward_keys, tmp_path):
    names = {7: '"><b>x</script>', 0: "__proto__", 3: "=1+1 \u202eé"}
    for category, text in names.items():
        name(page, category, text)
    assert read_names(saved(page, tmp_path)).names == names
    for key in "23456":
        press(page, key)
        assert page.locator("b, i").count() == 0
    press(page, "3")
    assert set(awkward_keys) <= set(page.locator(".image-tile .path").all_inner_texts())
    shown = {names[7], names[0], "=1+1 \\u{202e}é", "uncategorised"}
    assert set(page.locator(".tags .name").all_inner_texts()) == shown
    page.locator(".image-tile", has_text='"><b>.jpg').click()
    expect(page).to_have_title('"><b>.jpg · findling')
    assert page.locator("b, i").count() == 0


def test_the_page_reads_a_names_file_as_export_does(page, tmp_path):
    for text in (
        '\ufeff{"Names": {"category 7": "a\\u00a0 e\\u0301 ", "0.0": 5, "3": null},\r\n"drop": 3}',
        '{"names": {"uncategorised": "a\\": b", "99": "gone", "099": "gone"}, "drop": ["0", 7.0]}',
        '{"names": null}',
        '{"Objects": [{"Key":"x","content":"00000000000000AB","box":[1,2,3,4.5],"name":7}]}',
        '{"objects": [{"key": "cat0.jpg", "was": [20, 20, 100, 90], "box": null}]}',
        '{"objects": [{"key": "x", "was": [1, 2, 3, 4], "name": "a"}]}',
        '{"objects": [{"key": "x", "box": [3, 2, 1, 4], "name": "a"}]}',
        '{"objects": [{"key": "x", "box": [1, 2, 3, 4]}]}',
        '{"objects": [3]}',
        '{"names": {"7": "a", "7": "b"}}',
        '{"names": {"7": "a\\u0007"}}',
        '{"names": {"dog": "7"}}',
        '{"names": {"7": true}}',
        '{"names": ["a"]}',
        '{"images": []}',
        "[]",
        "7,dog",
    ):
        (tmp_path / "given.json").write_text(text, encoding="utf-8")
        said = load(page, text)
        try:
            wanted = read_names(tmp_path / "given.json")
        except UsageError:
            assert "was not loaded" in said, text
        else:
            assert replace(read_names(saved(page, tmp_path)), revision="") == wanted
            assert ("no category 99" in said) == ("99" in text)


@pytest.mark.parametrize(
    ("things", "said"),
    [((), "No object was found"), ((Thing(-1, mask=None),), "No category formed")],
)
def test_with_no_object_or_no_category_every_view_opens(things, said, browser, tmp_path):
    store = write_store(tmp_path, [File("gone.jpg", things), File("here.jpg", things)])
    (tmp_path / "source/gone.jpg").unlink()
    with visiting(browser, findling.report(store, tmp_path / "report")) as visit:
        expect(visit.page.locator("main")).to_contain_text(said)
        for key, title in zip(
            "2456", ["Map", "Rare objects", "Near-duplicates", "Files"], strict=True
        ):
            press(visit.page, key)
            expect(visit.page.locator("h1")).to_have_text(title)
        press(visit.page, "3 ArrowDown Enter")
        expect(visit.page.locator(".notice")).to_contain_text("gone.jpg: no such file")
        press(visit.page, "j ArrowRight")
        expect(visit.page.locator(".stage g")).to_have_count(len(things))


def test_100000_objects_load_under_5_mb_and_say_that_they_are_a_sample(browser, tmp_path):
    """Draws a tenth of the default sample, and so counts the sample's data ten times."""
    store = write_store(tmp_path, crowd(5000, 20, 300, mask=None))
    index = findling.report(store, tmp_path / "report", max_images=200)
    with visiting(browser, index) as visit:
        expect(visit.page.locator("h1")).to_have_text("100,000 objects in 5,000 images")
        data = json.loads(visit.page.locator("#data").text_content())
        most = visit.bytes_loaded() + 9 * len(json.dumps([data["images"], data["objects"]]))
        print(f"The first page loads at most {most / 1e6:.2f} MB.")
        assert most < 5e6
        assert len(visit.files()) > 100
        for key in "12345":
            press(visit.page, key)
            expect(visit.page.locator("main")).to_contain_text("sample" if key < "5" else "No near")
        press(visit.page, "3")
        expect(visit.page.locator(".notice")).to_contain_text("of the 5,000 images")
        visit.page.locator(".image-tile").last.scroll_into_view_if_needed()
        expect(visit.page.locator(".image-tile").nth(40)).to_be_attached()
