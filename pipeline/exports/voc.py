"""A dataset in PASCAL VOC's layout."""

import json
from xml.etree.ElementTree import Element

from findling.pipeline.exports.class_numbers import class_list
from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.pictures import IMAGE_COLUMNS, IMAGE_LIST, Picture, map_pictures
from findling.pipeline.output.text import csv_rows, element, fields, xml

CLASSES = "dataset_meta.json"
"""Datumaro and CVAT read the classes here. Their labelmap.txt cannot hold a colon."""


def write(dataset: Dataset, out: str) -> None:
    with (
        open_folder(out, "voc") as folder,
        folder.text(IMAGE_LIST) as image_list,
        folder.text("ImageSets/Main/train.txt") as train,
        folder.text("ImageSets/Main/val.txt") as val,
    ):
        held_out, earlier = dataset.validation(), folder.earlier(CLASSES)
        classes = class_list(dataset, json.loads(earlier)["labels"] if earlier else ())

        def write_image(picture: Picture) -> tuple[str, tuple[int, str, str]]:
            name, data = picture.file(only_jpeg=True)
            folder.write(f"JPEGImages/{name}", data)
            folder.write(f"Annotations/{picture.stem}.xml", _annotation(picture, name))
            return picture.stem, picture.list_row(f"JPEGImages/{name}")

        write_rows = csv_rows(image_list, IMAGE_COLUMNS)
        for stem, row in map_pictures(write_image, dataset, out):
            write_rows([row])
            (val if held_out[row[0]] else train).write(f"{stem}\n")
        folder.write(CLASSES, json.dumps({"labels": list(classes)}, indent=2).encode())


def _annotation(picture: Picture, name: str) -> bytes:
    size = fields(width=picture.image.width, height=picture.image.height, depth=3)
    heading = fields(folder="JPEGImages", filename=name, size=size, segmented=0)
    return xml(element("annotation", [*heading, *map(_object, picture.labels)])).encode()


def _object(label: Label) -> Element:
    x0, y0, x1, y1 = label.pixel_box
    box = fields(xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)  # from 1, both ends included
    parts = fields(name=label.name, pose="Unspecified", truncated=0, difficult=0, bndbox=box)
    return element("object", parts)
