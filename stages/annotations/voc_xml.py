"""Reads one PASCAL VOC annotation file."""

import math
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from findling.stages.annotations.records import MAX_DEPTH, TrueImage, as_boxes, rotated_bounds
from findling.storage_schemas.errors import UsageError


def read_voc(path: Path, folder: Path) -> TrueImage:
    """Return every object, difficult and truncated ones too, but not their parts."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        level = [root]
        for _ in range(MAX_DEPTH):
            for element in level:
                element.tag = element.tag.rpartition("}")[2].lower()
            level = [child for element in level for child in element]
        if level:
            raise ValueError("it is nested too deeply")
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        objects = root.findall("object") + root.findall("objects/object")
        boxes = as_boxes([_box(each) for each in objects])
    except (OSError, LookupError, ParseError, ValueError) as error:
        raise UsageError(f"{path} is not VOC XML: {error}.", "Correct or remove it.") from None

    # <filename> goes stale when files are renamed, so it supplies only the suffix.
    key = PurePosixPath(path.relative_to(folder).as_posix())
    declared = PurePosixPath(_text(root, "filename"))
    if declared.suffix and declared.stem == key.stem:
        key = key.with_name(declared.name)
    width, height = (_text(root, f"size/{side}") for side in ("width", "height"))
    known = all(side.isdecimal() and int(side) > 0 for side in (width, height))
    return TrueImage(
        str(key),
        classes=tuple(_text(each, "name") or "object" for each in objects),
        boxes=boxes,
        size=(int(width), int(height)) if known else None,
    )


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _box(element: Element) -> tuple[float, float, float, float]:
    edges = [_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not all(edges):
        raise ValueError("an <object> lacks a <bndbox> with xmin, ymin, xmax and ymax")
    xmin, ymin, xmax, ymax = map(float, edges)
    if not (0 <= xmax - xmin + 1 < math.inf and 0 <= ymax - ymin + 1 < math.inf):
        raise ValueError(f"the box {', '.join(edges)} ends before it begins")
    box = xmin - 1, ymin - 1, xmax, ymax  # from 1-based pixels, both ends included
    degrees = float(_text(element, "attributes/attribute[name='rotation']/value") or 0)  # CVAT's
    if not math.isfinite(degrees):
        raise ValueError(f"a rotation is {degrees}")
    return rotated_bounds(box, degrees)
