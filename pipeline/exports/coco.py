"""COCO JSON, with masks as polygons or as RLE."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from itertools import dropwhile, takewhile

from findling.pipeline.exports.dataset import Dataset, class_ids
from findling.pipeline.exports.labels import Label, Shape
from findling.pipeline.output.files import open_output
from findling.pipeline.output.text import Json, write_json_list
from findling.storage_schemas.io.files import explained, filesystem

SIGNATURE = '{"info": {"description": "Objects found by findling"'


def write(dataset: Dataset, out: str) -> None:
    """COCO image ids are the store's image ids plus 1, so they are the same in every export."""
    with (
        open_output(out, SIGNATURE) as file,
        tempfile.TemporaryFile("w+", encoding="ascii") as images,
    ):
        ids = class_ids(dataset, _earlier_ids(out))
        categories = [{"id": n, "name": name, "supercategory": ""} for name, n in ids.items()]

        def annotations() -> Iterator[Json]:
            for number, (image, labels) in enumerate(dataset):
                size = {"width": image.width, "height": image.height}
                record = {"id": image.id + 1, "file_name": image.key, **size}
                images.write((",\n" if number else "\n") + json.dumps(record))
                yield from (_annotation(label, ids[label.name], dataset.shapes) for label in labels)

        file.write(SIGNATURE + '},\n"licenses": [],\n"categories": ')
        write_json_list(file, categories)
        file.write(',\n"annotations": ')
        write_json_list(file, ({"id": n} | each for n, each in enumerate(annotations(), start=1)))
        file.write(',\n"images": [')
        images.seek(0)
        shutil.copyfileobj(images, file)
        file.write("\n]}\n")


def _earlier_ids(out: str) -> dict[str, int]:
    """Read the category ids of the export at `out`, which lists them first, one on each line."""
    opened, path = filesystem(out)
    with (
        contextlib.suppress(FileNotFoundError, ValueError, KeyError),  # none, or not as written
        explained("read", out),
        opened.open(path) as file,
    ):
        lines = dropwhile(lambda line: not line.startswith(b'{"id"'), file)
        rows = takewhile(lambda line: line.startswith(b'{"id"'), lines)
        records = (json.loads(row.rstrip(b",\r\n")) for row in rows)
        return {each["name"]: int(each["id"]) for each in records}
    return {}


def _annotation(label: Label, category_id: int, shapes: Shape) -> Json:
    x0, y0, x1, y1 = label.box
    segmentation: object = []
    area = (x1 - x0) * (y1 - y0)
    extra: Json = {}
    if shapes == "polygons":
        segmentation = [polygon.ravel().tolist() for polygon in label.polygons()]
        if label.has_mask:
            extra["mask_rle"], area = label.run_lengths()
    elif shapes == "masks" and label.has_mask:
        segmentation, area = label.run_lengths()
    return {
        "image_id": label.image.id + 1,
        "category_id": category_id,
        "bbox": [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)],
        "area": round(area, 2),
        "segmentation": segmentation,
        "iscrowd": 0,
        "score": label.found.score,
        "object_id": label.found.id,
        **extra,
    }
