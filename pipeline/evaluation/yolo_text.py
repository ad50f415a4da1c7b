"""Reads a folder of YOLO label files."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from findling.pipeline.evaluation.records import TrueImage, as_boxes, read_text
from findling.storage_schemas.errors import UsageError

_NOT_LABELS = re.compile(r"(classes|readme.*|licen[cs]e.*)\.txt", re.IGNORECASE)
_ROW = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+\d.e]+){4}", re.MULTILINE)
# Tools write boxes that stick out a little; a value beyond this is in pixels.
_SLACK = 0.5


def label_files(texts: Sequence[Path]) -> list[Path]:
    """Pick the label files: those in folders where some text file holds a row, or all are empty.

    That leaves out the notes and image lists that sit at the top of a dataset.
    """
    folders = defaultdict(list)
    for path in texts:
        if not _NOT_LABELS.fullmatch(path.name):
            folders[path.parent].append(path)
    return [
        path
        for paths in folders.values()
        if any(_ROW.search(each.read_bytes().replace(b"\0", b"")) for each in paths)
        or not any(each.stat().st_size for each in paths)
        for path in paths
    ]


def read_yolo(paths: Sequence[Path], folder: Path) -> list[TrueImage]:
    names = _class_names(folder)
    truth = []
    for path in paths:
        rows = [
            _parse_row(line, f"{path}, line {number}")
            for number, line in enumerate(read_text(path).splitlines(), start=1)
            if line.strip() and not line.lstrip().startswith("#")
        ]
        classes = tuple(names.get(index, index) for index, _ in rows)
        boxes = as_boxes([box for _, box in rows])
        key = path.relative_to(folder).as_posix()
        truth.append(TrueImage(key, classes, boxes, normalised=True))
    return truth


def _parse_row(line: str, where: str) -> tuple[str, tuple[float, float, float, float]]:
    remedy = (
        "A YOLO row is `class cx cy w h` or `class x y x y x y ...`, in fractions of the image."
    )
    try:
        index, *values = map(float, line.split())
    except ValueError:
        raise UsageError(f"{where} is not numbers with spaces between.", remedy) from None
    if not index.is_integer() or len(values) < 4 or len(values) % 2:
        raise UsageError(f"{where} is neither a box nor a polygon.", remedy)
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise UsageError(f"{where} has a value outside 0..1.", remedy)
    xs, ys = values[0::2], values[1::2]
    if len(values) == 4:
        x, y, width, height = values
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    return str(int(index)), (min(xs), min(ys), max(xs), max(ys))


def _class_names(folder: Path) -> Mapping[str, str]:
    """Return {class number: name} from the nearest `classes.txt` or `data.yaml`, if any."""
    for place in (folder, *folder.resolve().parents[:2]):
        if (path := place / "classes.txt").is_file():
            lines = filter(None, map(str.strip, read_text(path).splitlines()))
            return {str(index): name for index, name in enumerate(lines)}
        if (path := place / "data.yaml").is_file():
            try:
                names = yaml.load(read_text(path), yaml.BaseLoader)["names"]  # all as strings
            except yaml.YAMLError as error:
                cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
                raise UsageError(f"{path} is not YAML: {cause}", "Correct or remove it.") from None
            except (KeyError, TypeError):
                names = None
            if not isinstance(names, list | dict):
                raise UsageError(f"{path} has no readable `names`.", "Correct or remove it.")
            numbered = names.items() if isinstance(names, dict) else enumerate(names)
            return {str(index): str(name) for index, name in numbered}
    return {}
