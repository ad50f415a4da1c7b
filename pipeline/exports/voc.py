"""A dataset in PASCAL VOC's layout."""

import json
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from findling.pipeline.exports.class_numbers import class_list
from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.file_names import IMAGE_COLUMNS, IMAGE_LIST, image_row
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.pictures import ImageEncoder
from findling.pipeline.output.text import csv_rows, element, fields, xml
from findling.pipeline.snapshot.objects import FoundImage

CLASSES = "dataset_meta.json"
"""Datumaro and CVAT read the classes here. Their labelmap.txt cannot hold a colon."""


def write(dataset: Dataset, out: str) -> None:
    with (
        open_folder(out, "voc") as folder,
        folder.text(IMAGE_LIST) as image_list,
        folder.text("ImageSets/Main/train.txt") as train,
        folder.text("ImageSets/Main/val.txt") as val,
    ):
        encoder, held_out = ImageEncoder(dataset), dataset.validation()
        earlier = folder.earlier(CLASSES)
        classes = class_list(dataset, json.loads(earlier)["labels"] if earlier else ())

        def write_image(image: FoundImage, labels: Sequence[Label]) -> tuple[FoundImage, str]:
            name, data = encoder.file(image, only_jpeg=True)
            annotation = xml(_annotation(image, name, labels))
            folder.write(f"JPEGImages/{name}", data)
            folder.write(f"Annotations/{encoder.stem(image)}.xml", annotation.encode())
            return image, name

        write_rows = csv_rows(image_list, IMAGE_COLUMNS)
        for image, name in dataset.map(write_image):
            write_rows([image_row(image, f"JPEGImages/{name}")])
            (val if held_out[image.id] else train).write(f"{encoder.stem(image)}\n")
        folder.write(CLASSES, json.dumps({"labels": list(classes)}, indent=2).encode())


def _annotation(image: FoundImage, name: str, labels: Sequence[Label]) -> Element:
    size = fields(width=image.width, height=image.height, depth=3)
    heading = fields(folder="JPEGImages", filename=name, size=size, segmented=0)
    return element("annotation", [*heading, *map(_object, labels)])


def _object(label: Label) -> Element:
    x0, y0, x1, y1 = label.pixel_box
    box = fields(xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)  # from 1, both ends included
    parts = fields(name=label.name, pose="Unspecified", truncated=0, difficult=0, bndbox=box)
    return element("object", parts)
