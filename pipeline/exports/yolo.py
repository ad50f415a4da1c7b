"""A dataset in Ultralytics' layout, with boxes or segments."""

from collections.abc import Sequence
from itertools import cycle

import yaml

from findling.pipeline.exports.class_numbers import class_list
from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label, Shape
from findling.pipeline.exports.pictures import IMAGE_COLUMNS, IMAGE_LIST, Picture, map_pictures
from findling.pipeline.output.text import csv_rows
from findling.pipeline.progress import log

DESCRIPTION = "data.yaml"


def write(dataset: Dataset, out: str) -> None:
    with open_folder(out, "yolo") as folder:
        held_out, earlier = dataset.validation(), folder.earlier(DESCRIPTION)
        numbers = class_list(dataset, yaml.safe_load(earlier)["names"].values() if earlier else ())

        def write_image(picture: Picture) -> Sequence[object]:
            split = "val" if held_out[picture.image.id] else "train"
            (name, data), labels = picture.file(), picture.labels
            rows = (f"{numbers[one.name]} {_coords(one, dataset.shapes)}\n" for one in labels)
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
        folder.write(DESCRIPTION, description.encode())


def _coords(label: Label, shapes: Shape) -> str:
    x0, y0, x1, y1 = label.box
    values = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
    if shapes == "polygons":
        values = label.polygon().ravel().tolist()
    sides = cycle((label.image.width, label.image.height))
    return " ".join(f"{value / side:.6f}" for value, side in zip(values, sides, strict=False))
