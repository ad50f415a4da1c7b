"""What a reader does in the gallery. `page` comes from `support.browser.visiting`."""

from playwright.sync_api import expect


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def view(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()


def expect_cards(page, *sizes):
    wanted = [f"{size} object{'s' * (size != 1)}" for size in sizes]
    expect(page.locator(".card:not(.dropped) .open")).to_have_text(wanted)


def name(page, category, text):
    box = page.get_by_label(f"Name of category {category}", exact=True)
    box.fill(text)
    box.press("Enter")


def saved(page, folder):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save names.json").click()
    download.value.save_as(folder / download.value.suggested_filename)
    page.locator("#toast").get_by_role("button", name="Close").click()
    return folder / "names.json"


def choose_file(page, content):
    data = content if isinstance(content, bytes) else content.encode()
    page.locator("#toast").evaluate("toast => toast.replaceChildren()")
    page.locator("#file").set_input_files({"name": "n.json", "mimeType": "", "buffer": data})


def load(page, content):
    """Load a names file, and return what the page says."""
    choose_file(page, content)
    return page.locator("#toast p").text_content()


def open_image(page, key):
    view(page, "Images")
    page.get_by_label("Filter by path or name").fill(key)
    page.locator(".image-tile").filter(has=page.get_by_text(key, exact=True)).click()
    expect(page.locator("h1")).to_have_text(key)


def on_screen(page, x, y):
    """Return where a pixel of the open image is, at the present zoom."""
    return page.locator(".stage > svg").evaluate(
        """(svg, at) => {
            const {x, y} = new DOMPoint(...at).matrixTransform(svg.getScreenCTM());
            return [x, y];
        }""",
        [x, y],
    )


def drag(page, start, end):
    """Drag between two pixels of the open image."""
    start, end = on_screen(page, *start), on_screen(page, *end)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def choose_object(page, box):
    page.mouse.click(*on_screen(page, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2))


def give_name(page, text):
    """Answer the dialog that asks for a category or a new name."""
    page.locator("#picker input").fill(text)
    press(page, "Enter")


def move_object(page, box, text):
    choose_object(page, box)
    press(page, "g")
    give_name(page, text)


def reject_object(page, box):
    choose_object(page, box)
    press(page, "x")


def draw_box(page, box, text):
    press(page, "w n")
    give_name(page, text)
    drag(page, box[:2], box[2:])
    press(page, "w")
