"""One picture of what each finished stage made of one image."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from findling.pipeline.file_statuses import unread_files
from findling.pipeline.found import category_name
from findling.pipeline.inspection.sheet import COLUMNS, SIDE, Panel, Row, draw_sheet, fitted
from findling.pipeline.report.drawing import overlay
from findling.pipeline.results import images_in_unit
from findling.pipeline.snapshot import Snapshot
from findling.storage_schemas.arrays import KEY, REASON, STATUS, Status
from findling.storage_schemas.errors import UsageError, unknown
from findling.storage_schemas.locations import Location, local_path

_SOFTWARE = "findling inspect"


def inspect_image(store: Location, key: str, out: Location | None = None) -> Path:
    """Write a PNG to `out`, or else to a temporary file, and return its path."""
    path = None if out is None else _free_path(out)
    snapshot = Snapshot.of(store)
    image_id = _image_id(snapshot, key)
    picture = fitted(snapshot.picture(image_id, key, SIDE))
    rows = [Row(key, []), *snapshot.recipe.rows(snapshot, image_id, picture)]
    if "categories" in snapshot.finished:
        rows.append(_objects(snapshot, image_id, picture))
    signature = PngInfo()
    signature.add_text("Software", _SOFTWARE)
    # Not the current folder by default, which may be the source.
    path = path or Path(tempfile.mkdtemp(prefix="findling-"), "inspect.png")
    try:
        draw_sheet(rows).save(path, "PNG", pnginfo=signature)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", "Give another --out.") from None
    return path


def _free_path(out: Location) -> Path:
    path = local_path(out, "--out")
    try:
        with Image.open(path, formats=["PNG"]) as existing:
            if existing.info.get("Software") == _SOFTWARE:
                return path
    except FileNotFoundError:
        return path
    except OSError:
        pass
    raise UsageError(f"{path} exists, and `inspect` did not write it.", "Give another --out.")


def _image_id(snapshot: Snapshot, key: str) -> int:
    catalog = snapshot.catalog
    for index, unit in enumerate(catalog):
        for row in np.flatnonzero(unit.read(KEY) == key):
            image = range(index * catalog.span + row, index * catalog.span + row + 1)
            if snapshot.images.per_image(STATUS, image)[0] == Status.OK:
                return image.start
            raise UsageError(f"{key} was not read: {snapshot.images.per_image(REASON, image)[0]}.")
    for file in unread_files(snapshot.table("catalog", "unread")):
        if file.key == key:
            raise UsageError(f"{key} was not read: {file.reason}.")
    raise unknown("image", key, catalog[0].read(KEY).tolist())


def _objects(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Row:
    images = images_in_unit(snapshot, image_id // snapshot.table("objects").span)
    image = next(image for image in images if image.id == image_id)
    accepted = [found for found in image.objects if found.score >= snapshot.record.label_score]
    panels = [Panel(fitted(overlay(picture, image, accepted, SIDE)), "exported by default")]
    for found in image.objects[: COLUMNS - 1]:
        caption = f"score {found.score:.2f}, {category_name(found.category)}"
        panels.append(Panel(fitted(overlay(picture, image, [found], SIDE)), caption))
    return Row(f"objects: {len(accepted)} accepted of {len(image.objects)} candidates", panels)
