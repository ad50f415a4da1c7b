"""Reads the XML of PASCAL VOC and of CVAT for images 1.1, and VOC's instance masks in PNG."""

from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import ElementTree
from PIL import Image

from findling.stages.annotations import records
from findling.stages.annotations.masks import Masks, mask_from_pixels
from findling.stages.annotations.records import LabelledImage
from findling.storage_schemas.errors import UsageError

IGNORED = 255

_CVAT_SHAPES = ("box", "polygon", "mask", "ellipse")
_OTHERS = "CVAT's tags, points, lines, cuboids and skeletons are not objects, and were left out."


def read_xml(path: Path, folder: Path) -> list[LabelledImage]:
    """Read the one image of a VOC file, or all those of a CVAT file."""
    kind = "VOC XML"
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag == "annotations" and (images := root.findall("image")):
            kind = "CVAT XML"
            return [_cvat_image(image) for image in images]
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>, and has no <image>")
        return [_voc_image(root, path, folder)]
    except (OSError, LookupError, ParseError, ValueError) as error:
        raise UsageError(f"{path} is not {kind}: {error}.", "Correct or remove it.") from None


def _voc_image(root: Element, path: Path, folder: Path) -> LabelledImage:
    """Return every object, difficult and truncated ones too, but not their parts."""
    objects = map(_voc_object, root.findall("object") + root.findall("objects/object"))
    # <filename> goes stale when files are renamed, so it supplies only the suffix.
    key = PurePosixPath(path.relative_to(folder).as_posix())
    declared = PurePosixPath(_text(root, "filename"))
    if declared.suffix and declared.stem == key.stem:
        key = key.with_name(declared.name)
    width, height = (_text(root, f"size/{side}").partition(".")[0] for side in ("width", "height"))
    known = all(side.isdecimal() and int(side) > 0 for side in (width, height))
    return LabelledImage.of(str(key), objects, size=(int(width), int(height)) if known else None)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _voc_object(element: Element) -> records.Annotation:
    edges = [_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not all(edges):
        raise ValueError("an <object> lacks a <bndbox> with xmin, ymin, xmax and ymax")
    xmin, ymin, xmax, ymax = map(records.parse_number, edges)
    if xmax < xmin - 1 or ymax < ymin - 1:
        raise ValueError(f"the box {', '.join(edges)} ends before it begins")
    box = xmin - 1, ymin - 1, xmax, ymax  # from 1-based pixels, both ends included
    degrees = records.parse_number(
        _text(element, "attributes/attribute[name='rotation']/value") or "0"
    )
    return records.Annotation(records.rotated_bounds(box, degrees), _text(element, "name"))


def read_voc_masks(path: Path, folder: Path) -> LabelledImage:
    """Read a PNG in which each object has its own number."""
    from scipy import ndimage

    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.mode not in ("P", "L"):
                raise ValueError(f"its pixels are {image.mode}, not numbers up to 255")
            size, numbers = image.size, np.asarray(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"{path} is not an instance mask: {error}.",
            "Save a palette or grey PNG, with 0 for background and 255 for pixels to ignore.",
        ) from None
    windows = enumerate(ndimage.find_objects(numbers, IGNORED - 1), 1)
    objects = {number: window for number, window in windows if window}
    if not objects and numbers.any():
        raise UsageError(
            f"{path} holds only 0 and 255, so it does not tell objects apart.",
            "Number the objects from 1; 255 marks pixels to ignore.",
        )
    masks = [mask_from_pixels(numbers == number) for number in objects]
    return LabelledImage(
        path.relative_to(folder).as_posix(),
        classes=("object",) * len(objects),
        boxes=records.as_boxes(
            [(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in objects.values()]
        ),
        size=size,
        masks=Masks(masks, valid=mask_from_pixels(numbers != IGNORED)),
    )


def _cvat_image(image: Element) -> LabelledImage:
    """Read shapes as upright boxes. Grouped polygons or masks of one label are one object."""
    objects: dict[object, list[Element]] = {}
    for shape in (shape for shape in image if shape.tag in _CVAT_SHAPES):
        is_part = shape.tag in ("polygon", "mask") and shape.get("group_id", "0") != "0"
        group = (shape.get("group_id"), shape.get("label")) if is_part else shape
        objects.setdefault(group, []).append(shape)
    annotations = []
    for parts in objects.values():
        x0, y0, x1, y1 = zip(*map(_cvat_box, parts), strict=True)
        box = min(x0), min(y0), max(x1), max(y1)
        annotations.append(records.Annotation(box, parts[0].get("label", "").strip()))
    width, height = map(int, _numbers(image, "width", "height"))
    notes = (_OTHERS,) if any(shape.tag not in _CVAT_SHAPES for shape in image) else ()
    return LabelledImage.of(image.get("name", ""), annotations, size=(width, height), notes=notes)


def _cvat_box(shape: Element) -> tuple[float, float, float, float]:
    if shape.tag == "polygon":
        edges = [*map(records.parse_number, shape.get("points", "").replace(";", ",").split(","))]
        box = [min(edges[::2]), min(edges[1::2]), max(edges[::2]), max(edges[1::2])]
    elif shape.tag == "mask":
        left, top, width, height = _numbers(shape, "left", "top", "width", "height")
        box = [left, top, left + width, top + height]
    elif shape.tag == "ellipse":
        x, y, across, down = _numbers(shape, "cx", "cy", "rx", "ry")
        box = [x - across, y - down, x + across, y + down]
    else:
        box = _numbers(shape, "xtl", "ytl", "xbr", "ybr")
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"a <{shape.tag}> ends before it begins")
    return records.rotated_bounds(box, records.parse_number(shape.get("rotation") or "0"))


def _numbers(element: Element, *names: str) -> list[float]:
    if not all(map(element.get, names)):
        raise ValueError(f"a <{element.tag}> lacks one of {', '.join(names)}")
    return [records.parse_number(element.attrib[name]) for name in names]
