"""Reads the shapes of CVAT for images 1.1, each as the upright box around it."""

from xml.etree.ElementTree import Element

from findling.stages.annotations.records import (
    Annotation,
    LabelledImage,
    parse_number,
    rotated_bounds,
)

_SHAPES = ("box", "polygon", "mask", "ellipse")
_OTHERS = "CVAT's tags, points, lines, cuboids and skeletons are not objects, and were left out."


def read_cvat_image(image: Element) -> LabelledImage:
    """Grouped polygons or masks of one label are one object's parts. Raises a `ValueError`."""
    objects: dict[object, list[Element]] = {}
    for shape in (shape for shape in image if shape.tag in _SHAPES):
        is_part = shape.tag in ("polygon", "mask") and shape.get("group_id", "0") != "0"
        group = (shape.get("group_id"), shape.get("label")) if is_part else shape
        objects.setdefault(group, []).append(shape)
    annotations = []
    for parts in objects.values():
        x0, y0, x1, y1 = zip(*map(_box, parts), strict=True)
        box = min(x0), min(y0), max(x1), max(y1)
        annotations.append(Annotation(box, parts[0].get("label", "").strip()))
    width, height = map(int, _numbers(image, "width", "height"))
    notes = (_OTHERS,) if any(shape.tag not in _SHAPES for shape in image) else ()
    return LabelledImage.of(image.get("name", ""), annotations, size=(width, height), notes=notes)


def _box(shape: Element) -> tuple[float, float, float, float]:
    if shape.tag == "polygon":
        edges = [*map(parse_number, shape.get("points", "").replace(";", ",").split(","))]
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
    return rotated_bounds(box, parse_number(shape.get("rotation") or "0"))


def _numbers(element: Element, *names: str) -> list[float]:
    if not all(map(element.get, names)):
        raise ValueError(f"a <{element.tag}> lacks one of {', '.join(names)}")
    return [parse_number(element.attrib[name]) for name in names]
