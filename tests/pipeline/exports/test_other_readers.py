"""Exports as supervision, Datumaro and Label Studio's SDK read them. Needs the `readers` extra."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from support.awkward import CLASSES, NAMES, keys_by_stem

pytestmark = pytest.mark.slow


def reader(name):
    return pytest.importorskip(name, reason="needs the `readers` extra")


def corners(annotation):
    x, y, width, height = annotation.get_bbox()
    return x, y, x + width, y + height


def read_with_datumaro(folder, format):
    datumaro = reader("datumaro")
    dataset = datumaro.Dataset.import_from(str(folder), format)
    names = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    keys = keys_by_stem(folder)
    for item in dataset:
        assert item.media.data.shape[:2] == tuple(item.media.size)
    return {keys.pop(item.id): item for item in dataset}, names


def named_boxes(items, names):
    return {
        key: [(names[each.label], corners(each)) for each in item.annotations]
        for key, item in items.items()
    }


def filled(polygons, width, height):
    canvas = Image.new("1", (width, height))
    for polygon in polygons:
        ImageDraw.Draw(canvas).polygon((np.ravel(polygon) - 0.25).tolist(), fill=1)
    return np.asarray(canvas)


@pytest.mark.parametrize("shapes", ["boxes", "polygons"])
def test_supervision_reads_yolo(awkward, tmp_path, shapes):
    supervision = reader("supervision")
    awkward.export(tmp_path, format="yolo", shapes=shapes)
    keys, boxes, masks = keys_by_stem(tmp_path), {}, {}
    for split in ("train", "val"):
        paths = (f"images/{split}", f"labels/{split}", "data.yaml")
        dataset = supervision.DetectionDataset.from_yolo(*(str(tmp_path / path) for path in paths))
        assert dataset.classes == CLASSES
        for path, _, found in dataset:
            key = keys.pop(Path(path).stem)
            names = [dataset.classes[number] for number in found.class_id]
            boxes[key] = list(zip(names, found.xyxy, strict=True))
            masks[key] = [] if found.mask is None else found.mask
    awkward.assert_boxes(boxes, tolerance=0.02 if shapes == "boxes" else 0.6)
    if shapes == "polygons":
        awkward.assert_masks(masks, 0.88)


def test_supervision_reads_voc(awkward, tmp_path):
    supervision = reader("supervision")
    awkward.export(tmp_path, format="voc")
    folders = (str(tmp_path / name) for name in ("JPEGImages", "Annotations"))
    dataset, keys = supervision.DetectionDataset.from_pascal_voc(*folders), keys_by_stem(tmp_path)
    boxes = {
        keys[Path(path).stem]: [
            (dataset.classes[number], box)
            for number, box in zip(found.class_id, found.xyxy, strict=True)
        ]
        for path, _, found in dataset
    }
    awkward.assert_boxes(boxes, tolerance=0.5)


def test_datumaro_reads_voc(awkward, tmp_path):
    awkward.export(tmp_path, format="voc")
    items, names = read_with_datumaro(tmp_path, "voc_detection")
    assert {item.subset for item in items.values()} == {"train", "val"}
    boxes = named_boxes(items, names)  # it takes VOC's numbers as they stand
    shifted = {k: [(n, np.subtract(b, (1, 1, 0, 0))) for n, b in v] for k, v in boxes.items()}
    awkward.assert_boxes(shifted, tolerance=0.5)


@pytest.mark.parametrize("shapes", ["boxes", "polygons", "masks"])
def test_datumaro_reads_cvat(awkward, tmp_path, shapes):
    awkward.export(tmp_path / "task.zip", shapes=shapes)
    zipfile.ZipFile(tmp_path / "task.zip").extractall(tmp_path / "task")
    items, names = read_with_datumaro(tmp_path / "task", "cvat")
    assert names == list(NAMES.values())
    if shapes == "boxes":
        awkward.assert_boxes(named_boxes(items, names))
        return

    def masks(item):
        height, width = item.media.size
        if shapes == "polygons":
            groups = {}
            for number, each in enumerate(item.annotations):
                groups.setdefault(each.group or -number, []).append(each.points)
            return [filled(polygons, width, height) for polygons in groups.values()]
        *masked, box = item.annotations
        x0, y0, x1, y1 = map(round, corners(box))
        plain = np.zeros((height, width), bool)
        plain[y0:y1, x0:x1] = True
        return [*(each.image for each in masked), plain]

    read = {key: masks(item) if item.annotations else [] for key, item in items.items()}
    awkward.assert_masks(read, 1 if shapes == "masks" else 0.88)


@pytest.mark.parametrize("shapes", ["boxes", "polygons"])
def test_label_studio_accepts_and_converts_the_tasks(awkward, tmp_path, shapes):
    interface = reader("label_studio_sdk.label_interface")
    from label_studio_sdk.converter import Converter

    awkward.export(tmp_path / "out", format="label-studio", shapes=shapes)
    config = (tmp_path / "out/config.xml").read_text()
    tasks = json.loads((tmp_path / "out/tasks.json").read_bytes())
    checker = interface.LabelInterface(config)
    checker.validate()
    for number, task in enumerate(tasks):
        assert checker.validate_task({"data": task["data"]})
        assert checker.validate_prediction(task["predictions"][0])
        task |= {"id": number, "annotations": task["predictions"]}  # as if all were accepted
    (tmp_path / "done.json").write_text(json.dumps(tasks))

    converter = Converter(config, project_dir=None, download_resources=False)
    converter.convert_to_coco(str(tmp_path / "done.json"), str(tmp_path / "coco"), is_dir=False)
    coco = json.loads((tmp_path / "coco/result.json").read_bytes())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    boxes = {task["data"]["key"]: [] for task in tasks}
    keys = {task["data"]["image"]: task["data"]["key"] for task in tasks}
    images = {each["id"]: keys[each["file_name"]] for each in coco["images"]}
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        label = names[each["category_id"]], (x, y, x + width, y + height)
        boxes[images[each["image_id"]]].append(label)
    awkward.assert_boxes(boxes, tolerance=0.02 if shapes == "boxes" else 0.6)
