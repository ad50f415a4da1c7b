"""COCO JSON, written one record at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from findling.pipeline.found import UNCATEGORISED, FoundImage, FoundObject, category_name

SIGNATURE = '{"info": {"description": "Objects found by findling"'
"""How every such file begins."""
MAX_OBJECTS = 100

Record = dict[str, Any]


def write_coco(
    images: Callable[[], Iterable[FoundImage]], out: IO[str], *, min_score: float
) -> int:
    """Write every image and its objects of at least `min_score`; return how many objects.

    An image's id is its id in the store plus 1. The uncategorised have category id 1 and category
    c has c + 2, so ids mean the same in every export of a store. `images` is called twice.
    """
    categories: set[int] = set()

    def annotations() -> Iterator[Record]:
        for image in images():
            accepted = [found for found in image.objects if found.score >= min_score]
            for found in accepted[:MAX_OBJECTS]:
                if record := _annotation(found, image):
                    categories.add(found.category)
                    yield record

    out.write(SIGNATURE + '},\n"licenses": []')
    _write_list(out, "images", map(_image, images()))
    numbered = ({"id": number} | record for number, record in enumerate(annotations(), start=1))
    count = _write_list(out, "annotations", numbered)
    _write_list(out, "categories", map(_category, sorted(categories or {UNCATEGORISED})))
    out.write("}\n")
    return count


def _write_list(out: IO[str], name: str, records: Iterable[Record]) -> int:
    out.write(f',\n"{name}": [')
    count = 0
    for count, record in enumerate(records, start=1):
        out.write(("\n" if count == 1 else ",\n") + json.dumps(record, allow_nan=False))
    out.write("\n]")
    return count


def _image(image: FoundImage) -> Record:
    return {
        "id": int(image.id) + 1,
        "file_name": image.key,
        "width": int(image.width),
        "height": int(image.height),
    }


def _category_id(category: int) -> int:
    return int(category) - UNCATEGORISED + 1


def _category(category: int) -> Record:
    return {"id": _category_id(category), "name": category_name(category), "supercategory": ""}


def _annotation(found: FoundObject, image: FoundImage) -> Record | None:
    """Return the object clipped to its image, or None if nothing is left of it."""
    limits = (image.width, image.height) * 2
    x0, y0, x1, y1 = (
        round(float(min(max(edge, 0), limit)), 2)
        for edge, limit in zip(found.box, limits, strict=True)
    )
    width, height = round(x1 - x0, 2), round(y1 - y0, 2)
    if width <= 0 or height <= 0:
        return None
    record = {
        "image_id": int(image.id) + 1,
        "category_id": _category_id(found.category),
        "bbox": [x0, y0, width, height],
        "area": round(width * height, 2),
        "segmentation": [],
        "iscrowd": 0,
        "score": float(found.score),
    }
    if found.box_mask is None:
        return record
    columns, rows, pixels = _edges(found, image)
    return record | {"area": pixels, "segmentation": _rle(columns * image.height + rows, image)}


def _edges(found: FoundObject, image: FoundImage) -> tuple[NDArray[np.intp], NDArray[np.intp], int]:
    """Return the columns and rows where the mask turns on or off going down, and its area.

    Only the box is rendered: a whole image for each object would take most of an export's time.
    """
    x0, y0, x1, y1 = (round(edge) for edge in found.box)
    boxed = replace(found, box=(0, 0, x1 - x0, y1 - y0)).mask(x1 - x0, y1 - y0)
    left, top = max(x0, 0), max(y0, 0)
    visible = boxed[top - y0 : image.height - y0, left - x0 : image.width - x0]
    changes = np.diff(visible, axis=0, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(changes), max(changes.shape[1], 1))
    return columns + left, rows + top, int(np.count_nonzero(visible))


def _rle(edges: NDArray[np.intp], image: FoundImage) -> Record:
    """Return COCO's compressed run lengths, given the column-major offsets where runs meet."""
    size, end = [int(image.height), int(image.width)], image.height * image.width
    offsets, repeats = np.unique(edges, return_counts=True)
    # A run that goes on into the next column ends and begins at the same offset.
    runs = np.diff(offsets[(repeats == 1) & (offsets < end)], prepend=0, append=end)
    compressed = coco_mask.frPyObjects({"size": size, "counts": runs.tolist()}, *size)
    return {"size": size, "counts": compressed["counts"].decode("ascii")}
