"""Folders that trainers read: Ultralytics' YOLO layout, PASCAL VOC's, and crops by class."""

import json
from collections.abc import Sequence
from itertools import count, cycle
from xml.etree.ElementTree import Element

import yaml

from findling.pipeline.exports.dataset import Dataset, class_list
from findling.pipeline.exports.folder import class_folders, open_folder
from findling.pipeline.exports.labels import Label, Shape
from findling.pipeline.exports.pictures import IMAGE_COLUMNS, IMAGE_LIST, Picture, map_pictures
from findling.pipeline.exports.table import COLUMNS, csv_row
from findling.pipeline.output.text import csv_rows, element, fields, xml
from findling.pipeline.progress import log
from findling.pipeline.snapshot.objects import image_and_rank

DATA_YAML = "data.yaml"

VOC_CLASSES = "dataset_meta.json"
"""Datumaro and CVAT read the classes here. Their labelmap.txt cannot hold a colon."""

CROP_LIST = "crops.csv"


def write_yolo(dataset: Dataset, out: str, classes: Sequence[str] = (), header: str = "") -> None:
    """`classes` take the place of the store's categories, and `header` begins `data.yaml`."""
    with open_folder(out, "yolo") as folder:
        held_out, earlier = dataset.validation(), folder.earlier(DATA_YAML)
        known = yaml.safe_load(earlier)["names"].values() if earlier else ()
        numbers = dict(zip(classes, count())) or class_list(dataset, known)

        def write_image(picture: Picture) -> Sequence[object]:
            split = "val" if held_out[picture.image.id] else "train"
            (name, data), labels = picture.file(), picture.labels
            rows = (_yolo_row(one, numbers[one.name], dataset.shapes) for one in labels)
            folder.write(f"images/{split}/{name}", data)
            folder.write(f"labels/{split}/{picture.stem}.txt", "".join(rows).encode())
            return picture.list_row(f"images/{split}/{name}")

        with folder.text(IMAGE_LIST) as file:
            csv_rows(file, IMAGE_COLUMNS)(map_pictures(write_image, dataset, out))
        if not held_out.any():
            log.warning("No image is held out, so `val` in data.yaml is the training set.")
        # Without `path`, trainers start from this file's folder, wherever it has been moved.
        description = f"train: images/train\nval: images/{'val' if held_out.any() else 'train'}\n"
        description += f"nc: {len(numbers)}\nnames:\n"
        for name, number in numbers.items():
            # Always quoted: which bare words are text differs between versions of YAML.
            quoted = yaml.safe_dump(name, default_style='"', allow_unicode=True, width=10_000)
            description += f"  {number}: {quoted}"
        folder.write(DATA_YAML, (header + description).encode())


def _yolo_row(label: Label, number: int, shapes: Shape) -> str:
    x0, y0, x1, y1 = label.box
    values = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
    if shapes == "polygons":
        values = label.polygon().ravel().tolist()
    sides = cycle((label.image.width, label.image.height))
    shares = " ".join(f"{value / side:.6f}" for value, side in zip(values, sides, strict=False))
    for x, y, visibility in () if label.keypoints is None else label.keypoints:
        shares += f" {x / label.image.width:.6f} {y / label.image.height:.6f} {visibility:.0f}"
    return f"{number} {shares}\n"


def write_voc(dataset: Dataset, out: str) -> None:
    with (
        open_folder(out, "voc") as folder,
        folder.text(IMAGE_LIST) as image_list,
        folder.text("ImageSets/Main/train.txt") as train,
        folder.text("ImageSets/Main/val.txt") as val,
    ):
        held_out, earlier = dataset.validation(), folder.earlier(VOC_CLASSES)
        classes = class_list(dataset, json.loads(earlier)["labels"] if earlier else ())

        def write_image(picture: Picture) -> tuple[str, tuple[int, str, str]]:
            name, data = picture.file(only_jpeg=True)
            folder.write(f"JPEGImages/{name}", data)
            folder.write(f"Annotations/{picture.stem}.xml", _voc_annotation(picture, name))
            return picture.stem, picture.list_row(f"JPEGImages/{name}")

        write_rows = csv_rows(image_list, IMAGE_COLUMNS)
        for stem, row in map_pictures(write_image, dataset, out):
            write_rows([row])
            (val if held_out[row[0]] else train).write(f"{stem}\n")
        folder.write(VOC_CLASSES, json.dumps({"labels": list(classes)}, indent=2).encode())


def _voc_annotation(picture: Picture, name: str) -> bytes:
    size = fields(width=picture.image.width, height=picture.image.height, depth=3)
    heading = fields(folder="JPEGImages", filename=name, size=size, segmented=0)
    return xml(element("annotation", [*heading, *map(_voc_object, picture.labels)])).encode()


def _voc_object(label: Label) -> Element:
    x0, y0, x1, y1 = label.pixel_box
    box = fields(xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)  # from 1, both ends included
    parts = fields(name=label.name, pose="Unspecified", truncated=0, difficult=0, bndbox=box)
    return element("object", parts)


def write_crops(dataset: Dataset, out: str) -> None:
    """Write a cropped image of each object, in a folder for each category."""
    with open_folder(out, "crops") as folder, folder.text(CROP_LIST) as index:
        folders = class_folders(dataset.classes, reserved=CROP_LIST)

        def write_image(picture: Picture) -> list[tuple[object, ...]]:
            crops, rows = picture.crops(cut_out=dataset.shapes == "masks"), []
            for label, (suffix, data) in zip(picture.labels, crops, strict=True):
                _, rank = image_and_rank(label.found.id)
                name = f"{folders[label.found.category]}/{picture.stem}-{rank}{suffix}"
                folder.write(name, data)
                rows.append((*csv_row(label), name))
            return rows

        write_rows = csv_rows(index, [*COLUMNS, "file"])
        for rows in map_pictures(write_image, dataset, out, skip_empty=True):
            write_rows(rows)
