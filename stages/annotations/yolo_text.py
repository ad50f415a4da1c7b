"""Reads a folder of YOLO label files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from findling.stages.annotations.records import TrueImage, as_boxes, read_text
from findling.stages.annotations.yolo_description import YoloMetadata, read_metadata
from findling.storage_schemas.errors import UsageError

_NOT_LABELS = re.compile(r"(classes|readme.*|licen[cs]e.*)\.txt", re.IGNORECASE)
_ROW = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+\d.e]+){4}", re.MULTILINE)
# Tools write boxes that stick out a little; a value beyond this is in pixels.
_MAX_OVERHANG = 0.5
_ROW_REMEDY = (
    "A YOLO row is `class cx cy w h` or `class x y x y x y ...`, in fractions of the image, "
    "and then perhaps a confidence. For keypoints, give `kpt_shape` in data.yaml."
)
_CONFIDENCE = "The last number of some YOLO rows was taken as a confidence, and not used."


@dataclass(frozen=True, slots=True)
class _LabelRow:
    path: Path
    line: int
    label: str
    values: tuple[float, ...]

    def error(self, cause: str, remedy: str = _ROW_REMEDY) -> UsageError:
        return UsageError(f"{self.path}, line {self.line} {cause}.", remedy)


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


def read_yolo(paths: Sequence[Path], folder: Path) -> list[TrueImage]:
    metadata, files = read_metadata(folder), {path: _rows(path) for path in paths}
    boxed = _begin_with_boxes([row for rows in files.values() for row in rows], metadata)
    truth = []
    for path, rows in files.items():
        read = [_box(row, boxed, metadata.keypoint_values) for row in rows]
        truth.append(
            TrueImage(
                path.relative_to(folder).as_posix(),
                tuple(metadata.names.get(row.label, row.label) for row in rows),
                as_boxes([box for box, _ in read]),
                normalised=True,
                notes=(_CONFIDENCE,) if any(has_confidence for _, has_confidence in read) else (),
            )
        )
    return truth


def _rows(path: Path) -> list[_LabelRow]:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where = f"{path}, line {number}"
        try:
            index, *values = map(float, line.split())
        except ValueError:
            raise UsageError(f"{where} is not numbers with spaces between.", _ROW_REMEDY) from None
        if not index.is_integer() or len(values) < 4:
            raise UsageError(f"{where} is neither a box nor a polygon.", _ROW_REMEDY)
        rows.append(_LabelRow(path, number, str(int(index)), tuple(values)))
    return rows


def _begin_with_boxes(rows: Sequence[_LabelRow], metadata: YoloMetadata) -> bool:
    """Say whether rows of over five values start with a box or are polygons; refuse if unclear."""
    if metadata.begin_with_boxes is not None:
        return metadata.begin_with_boxes
    long = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in long}) != 1:  # every pose has as many keypoints
        return False
    values = np.array([row.values for row in long])
    count, flags = values.shape[1] - 4, values[:, 6::3]
    if not np.isfinite(values).all():
        return False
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


def _looks_like_keypoints(values: NDArray[np.float64], each: int) -> bool:
    """Say whether most rows are a box around most of their points, which have `each` values."""
    count = (values.shape[1] - 4) // each
    points = values[:, 4 : 4 + count * each].reshape(len(values), count, each)[..., :2]
    centres, sizes = values[:, None, :2], values[:, None, 2:4]
    held = (np.abs(points - centres) <= 0.6 * sizes).all(axis=2) | (points <= 0).all(axis=2)
    inside = (np.abs(centres - 0.5) + sizes / 2 <= 0.55).all(axis=(1, 2))
    return bool(np.mean(inside & (held.mean(axis=1) > 0.7)) > 0.5)


def _box(row: _LabelRow, boxed: bool, keypoint_values: int | None) -> tuple[list[float], bool]:
    """Return the row's box, and whether a confidence was left out."""
    values = row.values
    extra = len(values) - 4
    if keypoint_values is not None and extra not in (0, keypoint_values, keypoint_values + 1):
        raise row.error(
            f"has {extra} numbers after its box; `kpt_shape` asks for {keypoint_values}",
            "Correct the row, or data.yaml.",
        )
    values = values[:4] if boxed else values
    has_confidence = len(values) % 2 == 1
    if has_confidence and not 0 <= values[-1] <= 1:
        raise row.error(f"ends in {values[-1]:g}, which is not a confidence from 0 to 1")
    values = values[:-1] if has_confidence else values
    if not all(-_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG for value in values):
        raise row.error("has a value outside 0..1")
    xs, ys = values[0::2], values[1::2]
    if len(values) == 4:
        x, y, width, height = values
        xs, ys = (x - width / 2, x + width / 2), (y - height / 2, y + height / 2)
    return [min(xs), min(ys), max(xs), max(ys)], has_confidence
