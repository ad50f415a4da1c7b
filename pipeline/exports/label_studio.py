"""Label Studio's tasks with predictions, their images, and the labelling config that fits."""

from itertools import chain, islice
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

import numpy as np

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label, Shape
from findling.pipeline.exports.pictures import Picture, map_pictures
from findling.pipeline.output.text import element, write_json_list, xml
from findling.storage_schemas.io.locations import is_url

LOCAL_FILES = "/data/local-files/?d=images"
TASKS_PER_FILE = 50_000
"""Label Studio limits the size of one import."""

_CONTROLS = {"boxes": "RectangleLabels", "polygons": "PolygonLabels"}

Record = dict[str, Any]


def write(dataset: Dataset, out: str) -> None:
    with open_folder(out, "label-studio") as folder:
        base = dataset.image_url or (f"{out}/images" if is_url(out) else LOCAL_FILES)

        def task(picture: Picture) -> Record:
            name, data = picture.file()
            folder.write(f"images/{name}", data)
            # Bucket URLs are not percent-encoded.
            in_bucket = is_url(base) and not base.startswith("http")
            url = f"{base.rstrip('/')}/{name if in_bucket else quote(name)}"
            prediction = {
                "model_version": "findling",
                "score": max((label.found.score for label in picture.labels), default=0),
                "result": [_result(label, dataset.shapes) for label in picture.labels],
            }
            return {"data": {"image": url, "key": picture.image.key}, "predictions": [prediction]}

        tasks = map_pictures(task, dataset, out)
        for number, first in enumerate(tasks, start=1):
            with folder.text("tasks.json" if number == 1 else f"tasks-{number}.json") as file:
                write_json_list(file, chain([first], islice(tasks, TASKS_PER_FILE - 1)))
        folder.write("config.xml", xml(_config(dataset)).encode())


def _config(dataset: Dataset) -> Element:
    image = element("Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = [_label(name) for name in dataset.classes.values()]
    control = element(_CONTROLS[dataset.shapes], labels, name="label", toName="image")
    return element("View", [image, control])


def _label(name: str) -> Element:
    if "$" in name:  # in a value it would start a variable, so results use an alias
        return element("Label", value=name.replace("$", "＄"), alias=name)
    return element("Label", value=name)


def _result(label: Label, shapes: Shape) -> Record:
    kind = _CONTROLS[shapes].lower()
    percent = 100 / np.array([label.image.width, label.image.height])
    geometry: Record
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
