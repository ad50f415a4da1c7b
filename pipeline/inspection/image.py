"""Draws a contact sheet of what each finished stage computed for one image."""

import os
import re
import tempfile
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from findling.pipeline.output.files import open_binary_output
from findling.pipeline.output.sheet import COLUMNS, SIDE, Panel, Row, draw_sheet, fitted
from findling.pipeline.registry import load_method
from findling.pipeline.snapshot.drawing import cut_out, overlay
from findling.pipeline.snapshot.object_table import images_in
from findling.pipeline.snapshot.objects import FoundObject, category_name
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.io.locations import Location, local_path

_SOFTWARE = "findling inspect"
_SIGNATURE = re.compile(rb"\A\x89PNG.*tEXtSoftware\0" + _SOFTWARE.encode(), re.DOTALL)
_SMALL_SHARE = 0.1
"""An object under this share of the image's longer side is lost in a panel of the whole."""


def inspect_image(store: Location, key: Location, out: Location | None = None) -> Path:
    """Write a PNG to `out`, or else to a temporary file, and return its path."""
    path = None if out is None else local_path(out, "--out")
    snapshot = Snapshot.of(store)
    image_id = snapshot.image_id(key := os.fspath(key))
    picture = fitted(snapshot.picture(image_id, SIDE))
    draw = load_method(snapshot.record.method).inspection_rows
    rows = [Row(key, []), *(draw(snapshot, image_id, picture) if draw else ())]
    if "categories" in snapshot.finished:
        rows.extend(_objects(snapshot, image_id, picture))
    signature = PngInfo()
    signature.add_text("Software", _SOFTWARE)
    # Not the current folder by default, which may be the source.
    path = path or Path(tempfile.mkdtemp(prefix="findling-"), "inspect.png")
    with open_binary_output(path, _SIGNATURE) as file:
        draw_sheet(rows).save(file, "PNG", pnginfo=signature)
    return path


def _objects(snapshot: Snapshot, image_id: int, picture: Image.Image) -> list[Row]:
    image = next(images_in(snapshot, [image_id]))
    accepted = [found for found in image.objects if found.score >= snapshot.record.label_score]
    best, large = image.objects[: COLUMNS - 1], 4 * SIDE

    def is_small(found: FoundObject) -> bool:
        x0, y0, x1, y1 = found.box
        return max(x1 - x0, y1 - y0) < _SMALL_SHARE * max(image.width, image.height)

    if any(map(is_small, [*best, *accepted])):
        picture = snapshot.picture(image_id, 2 * large)
    panels = [Panel(fitted(overlay(picture, image, accepted, SIDE)), "exported by default")]
    for found in best:
        if is_small(found):
            piece = cut_out(picture, image, found, SIDE // 2)
            drawn = Image.alpha_composite(Image.new("RGBA", piece.size, "white"), piece)
        else:
            drawn = fitted(overlay(picture, image, [found], SIDE))
        panels.append(Panel(drawn, f"score {found.score:.2f}, {category_name(found.category)}"))
    rows = [Row(f"objects: {len(accepted)} accepted of {len(image.objects)} candidates", panels)]
    if any(map(is_small, accepted)):
        enlarged = Panel(overlay(picture, image, accepted, large), "exported by default")
        rows.append(Row("the same, larger", [enlarged]))
    return rows
