"""Remakes docs/images/gallery.webp from the demo: `python -m support.readme_picture`, in tests/."""

import io
import tempfile
from pathlib import Path

from PIL import Image

import findling
from support.browser import chromium, visiting

PICTURE = Path(__file__).resolve().parents[2] / "docs/images/gallery.webp"
WINDOW = {"width": 1000, "height": 740}
SIDEBAR = 240
SCALE = 1.25


def screenshot(browser, index, scheme, prepare):
    options = {"viewport": WINDOW, "color_scheme": scheme, "device_scale_factor": SCALE}
    with visiting(browser, index, **options) as visit:
        prepare(visit.page)
        visit.page.wait_for_function(
            "[...document.images].every(i => i.complete || i.y > innerHeight)"
        )
        return Image.open(io.BytesIO(visit.page.screenshot())).convert("RGB")


def overview(page):
    page.locator("header .path").evaluate("path => path.textContent = 'findling-demo/images'")


def images(page):
    page.keyboard.press("3")
    page.get_by_label("Filter by path or name").fill("-3")
    page.get_by_label("Order").select_option("Highest score first")
    page.locator(".scene path").first.wait_for()
    page.add_style_tag(content=".tools > :not(button) { display: none }")


def write_picture(index):
    with chromium() as browser:
        left = screenshot(browser, index, "light", overview)
        right = screenshot(browser, index, "dark", images)
    hidden = round(SIDEBAR * SCALE)
    both = Image.new("RGB", (2 * left.width - hidden, left.height))
    both.paste(right, (left.width - hidden, 0))
    both.paste(left)
    PICTURE.parent.mkdir(exist_ok=True)
    both.save(PICTURE, quality=80, method=6)
    print(f"{PICTURE}: {PICTURE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_picture(findling.demo(folder))
