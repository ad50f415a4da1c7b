"""COCO JSON, with masks as RLE or as polygons."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.labels import Label, Shape, polygon_area
from findling.pipeline.exports.output import open_output
from findling.pipeline.exports.text import write_json_list
from findling.pipeline.found import UNCATEGORISED, FoundImage

SIGNATURE = '{"info": {"description": "Objects found by findling"'

Record = dict[str, Any]


def write(dataset: Dataset, out: str) -> None:
    """An image's id is its id in the store plus 1. The uncategorised have category id 1 and
    category c has c + 2, so ids mean the same in every export of a store."""
    with (
        open_output(out, SIGNATURE) as file,
        tempfile.TemporaryFile("w+", encoding="ascii") as images,
    ):

        def annotations() -> Iterator[Record]:
            for number, (image, labels) in enumerate(dataset):
                images.write((",\n" if number else "\n") + json.dumps(_image(image)))
                yield from (_annotation(label, dataset.shapes) for label in labels)

        file.write(SIGNATURE + '},\n"licenses": [],\n"categories": ')
        write_json_list(file, (_category(*each) for each in dataset.classes.items()))
        file.write(',\n"annotations": ')
        write_json_list(file, ({"id": n} | each for n, each in enumerate(annotations(), start=1)))
        file.write(',\n"images": [')
        images.seek(0)
        shutil.copyfileobj(images, file)
        file.write("\n]}\n")


def _image(image: FoundImage) -> Record:
    return {
        "id": image.id + 1,
        "file_name": image.key,
        "width": image.width,
        "height": image.height,
    }


def _category_id(category: int) -> int:
    return category - UNCATEGORISED + 1


def _category(category: int, name: str) -> Record:
    return {"id": _category_id(category), "name": name, "supercategory": ""}


def _annotation(label: Label, shapes: Shape) -> Record:
    x0, y0, x1, y1 = label.box
    segmentation: object = []
    area = (x1 - x0) * (y1 - y0)
    if shapes == "polygons":
        polygons = label.polygons()
        segmentation = [polygon.ravel().tolist() for polygon in polygons]
        area = sum(map(polygon_area, polygons))
    elif shapes == "masks" and label.has_mask:
        segmentation, area = label.run_lengths()
    return {
        "image_id": label.image.id + 1,
        "category_id": _category_id(label.found.category),
        "bbox": [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)],
        "area": round(area, 2),
        "segmentation": segmentation,
        "iscrowd": 0,
        "score": label.found.score,
        "object_id": label.found.id,
    }
