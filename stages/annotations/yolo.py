"""Reads a folder of YOLO label files, with the `data.yaml` or `classes.txt` that explains them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from pydantic import BaseModel, PositiveInt, ValidationError

from findling.stages.annotations import records
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import OUTPUT_MARKER
from findling.storage_schemas.schemas.spec import Doubles

MAX_YAML_CHARACTERS = 2_000_000
_DATA_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_NAME_LISTS = ("classes.txt", "obj.names")
_NOT_LABELS = re.compile(r"(classes|readme.*|licen[cs]e.*)\.txt", re.IGNORECASE)
_ROW = re.compile(rb"^\W*\d[-+\d.e]*([ \t,;]+[-+\d.e]+){4}", re.MULTILINE | re.IGNORECASE)
# Tools write boxes that stick out a little; a value beyond this is in pixels.
_MAX_OVERHANG = 0.5
_ROW_REMEDY = (
    "A YOLO row is `class cx cy w h` or `class x y x y x y ...`, in fractions of the image, "
    "and then perhaps a confidence. For keypoints, give `kpt_shape` in data.yaml."
)
_CONFIDENCE = "The last number of some YOLO rows was taken as a confidence, and not used."


class _DataYaml(BaseModel):
    """Flat fields only, so that YAML aliases are never expanded and cannot fill memory."""

    names: list[str] | dict[str, str] = []
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    task: str = ""


class _Row(NamedTuple):
    where: str
    label: str
    values: list[float]

    def error(self, cause: str, remedy: str = _ROW_REMEDY) -> UsageError:
        return UsageError(f"{self.where} {cause}.", remedy)


def label_files(texts: Sequence[Path]) -> list[Path]:
    """Pick the label files: those in folders where some text file holds a row, or all are empty.

    That leaves out the notes and image lists that sit at the top of a dataset.
    """
    folders = defaultdict(list)
    for path in texts:
        if not _NOT_LABELS.fullmatch(path.name) or _has_row(path):  # license_plate_1.txt
            folders[path.parent].append(path)
    return [
        path
        for paths in folders.values()
        if any(map(_has_row, paths)) or not any(each.stat().st_size for each in paths)
        for path in paths
    ]


def _has_row(path: Path) -> bool:
    return bool(_ROW.search(path.read_bytes().replace(b"\0", b"")))


def read_yolo(paths: Sequence[Path], folder: Path) -> list[records.LabelledImage]:
    data, files = _read_yaml(records.nearest_file(folder, *_DATA_FILES)), [*map(_rows, paths)]
    names, classes = data.names, records.nearest_file(folder, *_NAME_LISTS)
    if classes and (
        not names or records.nearest_file(folder, *_NAME_LISTS, *_DATA_FILES) == classes
    ):
        names = list(filter(None, map(str.strip, records.read_text(classes).splitlines())))
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if data.task in ("pose", "segment", "obb"):
        boxed = data.task == "pose"
    elif data.kpt_shape or records.nearest_file(folder, OUTPUT_MARKER):
        boxed = data.kpt_shape is not None  # findling's own poses always have one
    else:
        boxed = _begin_with_boxes([row for rows in files for row in rows])
    keypoint_values = data.kpt_shape[0] * data.kpt_shape[1] if boxed and data.kpt_shape else None
    truth = []
    for path, rows in zip(paths, files, strict=True):
        boxes = [_box(row, boxed, keypoint_values) for row in rows]
        objects = map(records.Annotation, boxes, (names.get(row.label, row.label) for row in rows))
        notes = (_CONFIDENCE,) if not boxed and any(len(row.values) % 2 for row in rows) else ()
        key = path.relative_to(folder).as_posix()
        truth.append(records.LabelledImage.of(key, objects, normalised=True, notes=notes))
    return truth


def _read_yaml(path: Path | None) -> _DataYaml:
    text = records.read_text(path) if path else "{}"
    try:
        if len(text) <= MAX_YAML_CHARACTERS:
            return _DataYaml.model_validate(yaml.load(text, yaml.BaseLoader))  # all as strings
        cause = f"is over the limit of {MAX_YAML_CHARACTERS:,} characters"
    except RecursionError:
        cause = "is nested too deeply"
    except yaml.YAMLError as error:
        cause = f"is not YAML: {error}".replace('in "<unicode string>", ', "at ")
    except ValidationError as error:
        field, *_ = error.errors(include_input=False)[0]["loc"] or ["names"]
        cause = f"has no readable `{field}`"
    raise UsageError(f"{path} {' '.join(cause.split())}.", "Correct or remove it.")


def _rows(path: Path) -> list[_Row]:
    rows = []
    for number, line in enumerate(records.read_text(path).splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where = f"{path}, line {number}"
        cells = line.replace(";", " ").split()
        if "." in line or len(cells) < 5:  # otherwise a comma is decimal
            cells = " ".join(cells).replace(",", " ").split()
        try:
            index, *values = map(records.parse_number, cells)
        except ValueError:
            raise UsageError(f"{where} is not numbers with spaces between.", _ROW_REMEDY) from None
        if not index.is_integer() or len(values) < 4:
            raise UsageError(f"{where} is neither a box nor a polygon.", _ROW_REMEDY)
        rows.append(_Row(where, str(int(index)), values))
    return rows


def _begin_with_boxes(rows: Sequence[_Row]) -> bool:
    """Say whether rows of over five values start with a box or are polygons; refuse if unclear."""
    long = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in long}) != 1:  # every pose has as many keypoints
        return False
    values = np.array([row.values for row in long])
    count, flags = values.shape[1] - 4, values[:, 6::3]
    if count % 3 == 0 and np.isin(flags, (0, 1, 2)).all() and (flags == 2).any():
        return True
    if count in (4, 5):  # an oriented box has diagonals that bisect each other
        skew = values[:, 0:2] + values[:, 4:6] - values[:, 2:4] - values[:, 6:8]
        if np.median(np.abs(skew).max(axis=1)) < 1e-3:
            return False
    tracked = count == 2 and np.all((values[:, 5] >= 1) & (values[:, 5] % 1 == 0))
    if tracked or any(_looks_like_keypoints(values, each) for each in (2, 3) if count % each < 2):
        raise long[0].error(
            "could be a polygon, or a box followed by keypoints or a track",
            "Write `task: segment` for polygons, or `task: pose` for boxes, in a data.yaml there.",
        )
    return False


def _looks_like_keypoints(values: Doubles, each: int) -> bool:
    """Say whether most rows are a box around most of their points, which have `each` values."""
    count = (values.shape[1] - 4) // each
    points = values[:, 4 : 4 + count * each].reshape(len(values), count, each)[..., :2]
    centres, sizes = values[:, None, :2], values[:, None, 2:4]
    held = (np.abs(points - centres) <= 0.6 * sizes).all(axis=2) | (points <= 0).all(axis=2)
    inside = (np.abs(centres - 0.5) + sizes / 2 <= 0.55).all(axis=(1, 2))
    return bool(np.mean(inside & (held.mean(axis=1) > 0.7)) > 0.5)


def _box(row: _Row, boxed: bool, keypoint_values: int | None) -> list[float]:
    extra = len(row.values) - 4
    if keypoint_values is not None and extra not in (0, keypoint_values, keypoint_values + 1):
        raise row.error(
            f"has {extra} numbers after its box; `kpt_shape` asks for {keypoint_values}",
            "Correct the row, or data.yaml.",
        )
    values = row.values[: 4 if boxed else None]
    if len(values) % 2 and not 0 <= (last := values.pop()) <= 1:
        raise row.error(f"ends in {last:g}, which is not a confidence from 0 to 1")
    if not all(-_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG for value in values):
        raise row.error("has a value outside 0..1")
    xs, ys = values[0::2], values[1::2]
    if len(values) == 4:
        x, y, width, height = values
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    return [min(xs), min(ys), max(xs), max(ys)]
