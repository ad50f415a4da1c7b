"""Remakes the pictures in docs/images: `python -m support.readme_picture [dense] [gallery]`.

Run it in tests/. The gallery's is of the demo, and needs `chromium`.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage import data, measure

import findling
from support.browser import chromium, visiting

FOLDER = Path(__file__).resolve().parents[2] / "docs/images"
WINDOW = {"width": 1000, "height": 740}
SIDEBAR = 240
SCALE = 1.25
SCENES = ("coins", "hubble_deep_field")
DENSE_WIDTH, SMOOTHING = 800, 3
COLOURS = ["#ffd500", "#2ee6ff", "#ff6ad5", "#7dff6a", "#ff8a3d", "#a99bff"]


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


def gallery(folder):
    index = findling.demo(folder)
    with chromium() as browser:
        left = screenshot(browser, index, "light", overview)
        right = screenshot(browser, index, "dark", images)
    hidden = round(SIDEBAR * SCALE)
    both = Image.new("RGB", (2 * left.width - hidden, left.height))
    both.paste(right, (left.width - hidden, 0))
    both.paste(left)
    return both


def outlined(scene, objects):
    """Draw large and then reduce, since Pillow's lines are jagged."""
    zoom = SMOOTHING * DENSE_WIDTH / scene.width
    drawn = scene.resize([round(side * zoom) for side in scene.size], Image.Resampling.LANCZOS)
    for found in objects:
        colour = "white" if found.category < 0 else COLOURS[found.category % len(COLOURS)]
        for contour in measure.find_contours(np.pad(found.mask(*scene.size), 1), 0.5):
            points = (contour[:, ::-1] - 0.5) * zoom
            ImageDraw.Draw(drawn).line(points.ravel().tolist(), colour, 2 * SMOOTHING, "curve")
    return drawn.reduce(SMOOTHING)


def dense(folder):
    """Each scene is a collection of its own, with the default settings and the default export."""
    panels = []
    for name in SCENES:
        scene = Image.fromarray(getattr(data, name)()).convert("RGB")
        scene.save(source := folder / f"{name}.png")
        findling.discover(source, folder / name, workers=0)
        results = findling.open(folder / name)
        (image,) = results.images(results.label_score)
        notes = [stage.summary for stage in findling.status(folder / name).stages if stage.summary]
        print(f"{name}: {len(image.objects)} objects", *notes, sep="; ")
        panels.append(np.asarray(outlined(scene, image.objects)))
    height = min(map(len, panels))
    return Image.fromarray(np.hstack([panel[:height] for panel in panels]))


if __name__ == "__main__":
    makers = {"dense": dense, "gallery": gallery}
    for name in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder:
            makers[name](Path(folder)).save(path := FOLDER / f"{name}.webp", quality=80, method=6)
        print(f"{path}: {path.stat().st_size // 1000} kB")
