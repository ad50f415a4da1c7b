"""What the labelling tools CVAT and Label Studio import."""

import io
import json
import posixpath
import re
import tempfile
import threading
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO
from urllib.parse import quote
from xml.etree.ElementTree import Element

import numpy as np

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label, Shape
from findling.pipeline.exports.pictures import IMAGE_COLUMNS, IMAGE_LIST, Picture, map_pictures
from findling.pipeline.output.files import open_binary_output, open_output
from findling.pipeline.output.text import Json, csv_rows, element, fields, write_json_list, xml
from findling.pipeline.progress import log
from findling.pipeline.snapshot.objects import FoundImage
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.locations import is_url

_MARK = "Objects found by findling"
SIGNATURE = f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {_MARK} -->\n'
_ARCHIVE_SIGNATURE = re.compile(_MARK.encode() + rb"\Z")  # a ZIP file ends with its comment

LABEL_LIST = "labels.json"
"""For CVAT's raw label editor: its importers take no attributes from the XML's labels."""
_SCORE = {"name": "score", "mutable": False, "input_type": "number", "default_value": "1"}
_SCORE_RANGE = ("0", "1", "0.001")

NamedImage = tuple[str, FoundImage, Sequence[Label]]

LOCAL_FILES = "/data/local-files/?d=images"
TASKS_PER_FILE = 50_000
"""Label Studio limits the size of one import."""

_CONTROLS = {"boxes": "RectangleLabels", "polygons": "PolygonLabels"}


def write_cvat(dataset: Dataset, out: str) -> None:
    """Write CVAT for images 1.1: the XML alone, or a ZIP file that also holds the images."""
    if out.lower().endswith(".zip"):
        _write_cvat_zip(dataset, out)
        return
    stems = array("Q")  # as hashes, which take little memory

    def images() -> Iterator[NamedImage]:
        for image, labels in dataset:
            stems.append(hash64(posixpath.splitext(image.key)[0].encode()))
            yield image.key, image, labels

    with open_output(out, SIGNATURE) as file:
        _write_cvat_xml(file, dataset, images())
    if clashes := len(stems) - len(np.unique(stems)):
        log.warning(
            "%d images differ from another only in their suffix, which CVAT ignores. "
            "Export to a .zip, where they are renamed.",
            clashes,
        )


def _write_cvat_zip(dataset: Dataset, out: str) -> None:
    with (
        open_binary_output(out, _ARCHIVE_SIGNATURE) as file,
        zipfile.ZipFile(file, "w") as archive,
        tempfile.TemporaryDirectory(prefix="findling-") as temp,
    ):
        archive.comment = _MARK.encode()
        writing, image_list = threading.Lock(), io.StringIO()
        write_rows = csv_rows(image_list, IMAGE_COLUMNS)

        def write_image(picture: Picture) -> NamedImage:
            name, data = picture.file()
            with writing:
                archive.writestr(f"images/{name}", data)
                write_rows([picture.list_row(f"images/{name}")])
            return name, picture.image, picture.labels

        with open(f"{temp}/xml", "w", encoding="utf-8", newline="") as annotations:
            _write_cvat_xml(annotations, dataset, map_pictures(write_image, dataset, out))
        archive.write(annotations.name, "annotations.xml")
        archive.writestr(IMAGE_LIST, image_list.getvalue())
        common = {"type": "any", "attributes": [{**_SCORE, "values": _SCORE_RANGE}]}
        labels = [{"name": name, **common} for name in dataset.classes.values()]
        archive.writestr(LABEL_LIST, json.dumps(labels))


def _write_cvat_xml(out: IO[str], dataset: Dataset, images: Iterable[NamedImage]) -> None:
    out.write(f"{SIGNATURE}<annotations>\n<version>1.1</version>\n{xml(_cvat_meta(dataset))}")
    for number, (name, image, labels) in enumerate(images):
        shapes = [
            shape
            for group, label in enumerate(labels, start=1)
            for shape in _cvat_shapes(label, dataset.shapes, group)
        ]
        size = {"width": image.width, "height": image.height}
        out.write(xml(element("image", shapes, id=number, name=name, **size)))
    out.write("</annotations>\n")


def _cvat_meta(dataset: Dataset) -> Element:
    def label(name: str) -> Element:
        score = fields(**_SCORE, values="\n".join(_SCORE_RANGE))
        return element("label", fields(name=name, type="any", attributes=fields(attribute=score)))

    size = dataset.results.snapshot.record.images.ok
    labels = [label(name) for name in dataset.classes.values()]
    task = fields(name="findling", size=size, mode="annotation", labels=labels)
    return element("meta", fields(task=task))


def _cvat_shapes(label: Label, shapes: Shape, group: int) -> Iterator[Element]:
    def shape(tag: str, **geometry: object) -> Element:
        score = element("attribute", f"{label.found.score:.3f}", name="score")
        return element(
            tag, [score], label=label.name, source="auto", occluded=0, **geometry, z_order=0
        )

    if shapes == "polygons":
        polygons = label.polygons()
        grouped = {"group_id": group} if len(polygons) > 1 else {}
        for polygon in polygons:
            points = ";".join(f"{x},{y}" for x, y in polygon.tolist())
            yield shape("polygon", points=points, **grouped)
    elif shapes == "masks" and label.has_mask and (pixels := label.pixels()).any():
        # Unlike COCO's runs, these go along the rows, and only within the box.
        edges = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
        runs = ", ".join(map(str, np.diff(edges, prepend=0, append=pixels.size).tolist()))
        left, top, right, bottom = label.pixel_box
        yield shape("mask", rle=runs, left=left, top=top, width=right - left, height=bottom - top)
    else:
        yield shape("box", **dict(zip(("xtl", "ytl", "xbr", "ybr"), label.box, strict=True)))


def write_label_studio(dataset: Dataset, out: str) -> None:
    """Write tasks with predictions, their images, and the labelling config that fits."""
    with open_folder(out, "label-studio") as folder:
        base = dataset.image_url or (f"{out}/images" if is_url(out) else LOCAL_FILES)

        def task(picture: Picture) -> Json:
            name, data = picture.file()
            folder.write(f"images/{name}", data)
            # Bucket URLs are not percent-encoded.
            in_bucket = is_url(base) and not base.startswith("http")
            url = f"{base.rstrip('/')}/{name if in_bucket else quote(name)}"
            prediction = {
                "model_version": "findling",
                "score": max((label.found.score for label in picture.labels), default=0),
                "result": [_studio_result(label, dataset.shapes) for label in picture.labels],
            }
            return {"data": {"image": url, "key": picture.image.key}, "predictions": [prediction]}

        tasks = map_pictures(task, dataset, out)
        for number, first in enumerate(tasks, start=1):
            with folder.text("tasks.json" if number == 1 else f"tasks-{number}.json") as file:
                write_json_list(file, chain([first], islice(tasks, TASKS_PER_FILE - 1)))
        folder.write("config.xml", xml(_studio_config(dataset)).encode())


def _studio_config(dataset: Dataset) -> Element:
    image = element("Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = [_studio_label(name) for name in dataset.classes.values()]
    control = element(_CONTROLS[dataset.shapes], labels, name="label", toName="image")
    return element("View", [image, control])


def _studio_label(name: str) -> Element:
    if "$" in name:  # in a value it would start a variable, so results use an alias
        return element("Label", value=name.replace("$", "＄"), alias=name)
    return element("Label", value=name)


def _studio_result(label: Label, shapes: Shape) -> Json:
    kind = _CONTROLS[shapes].lower()
    percent = 100 / np.array([label.image.width, label.image.height])
    geometry: Json
    if shapes == "polygons":
        geometry = {"points": (label.polygon() * percent).round(4).tolist(), "closed": True}
    else:
        corner, end = (np.reshape(label.box, (2, 2)) * percent).round(4)
        (x, y), (width, height) = corner.tolist(), (end - corner).round(4).tolist()
        geometry = {"x": x, "y": y, "width": width, "height": height, "rotation": 0}
    return {
        "id": f"object-{label.found.id}",
        "type": kind,
        "from_name": "label",
        "to_name": "image",
        "original_width": label.image.width,
        "original_height": label.image.height,
        "image_rotation": 0,
        "score": label.found.score,
        "value": geometry | {kind: [label.name]},
    }
