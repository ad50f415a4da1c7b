"""Reads predictions from a table with one box on each row."""

import io
import math
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from findling.stages.annotations.records import PredictedImage, refuse_fractions
from findling.stages.sources.delimited import SEPARATORS, find_column, read_rows
from findling.storage_schemas.errors import UsageError

# The headings that each column may have, in order of preference.
_IMAGE = ("key", "image", "filename", "file", "path", "imagepath", "imagename", "imageid")
_SCORE = ("score", "confidence", "conf", "probability", "prob")
_CATEGORY = ("name", "classname", "category", "categoryid", "cluster", "class", "label")
_ANGLE = ("angle", "rotation", "theta")
_CORNERS = (
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
)
_CORNER_AND_SIZE = (
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
)
_HEADER_WITHIN = 50
_FOOTER = re.compile(r"```|(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2},\d{3}")

_BoxRow = tuple[tuple[float, ...], float, str | None]
"""A box, its score and its category."""


@dataclass(frozen=True)
class _BoxColumns:
    header: list[str]
    image: int
    box: list[int]
    has_size: bool
    score: int | None
    category: int | None
    angle: int | None


def parse_box_csv(text: str, path: Path) -> list[PredictedImage]:
    """Return each image that the table names; a row with no coordinates names one with no box."""
    columns, rows = _find_table(text, path)
    numeric = [*columns.box, *([] if columns.score is None else [columns.score])]
    decimal_comma = any(
        "," in cell and not _THOUSANDS_OR_DECIMAL.fullmatch(cell)
        for _, row in rows
        for index, cell in enumerate(row)
        if index in numeric
    )
    found: dict[str, list[_BoxRow]] = {}
    for line, row in rows:
        try:
            key, boxes = _parse_row(row, columns, decimal_comma)
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}.", "Correct that row.") from None
        found.setdefault(key, []).extend(boxes)
    refuse_fractions(
        max((max(box) for each in found.values() for box, *_ in each), default=0), path
    )
    return [PredictedImage.ranked(key, *zip(*each, strict=True)) for key, each in found.items()]


def _find_table(text: str, path: Path) -> tuple[_BoxColumns, list[tuple[int, list[str]]]]:
    """Find the header, under any title, by trying each separator; return the rows below it."""
    for separator in SEPARATORS:
        rows = (row for row in read_rows(io.StringIO(text), str(path), separator) if any(row[1]))
        for _, row in islice(rows, _HEADER_WITHIN):
            if columns := _columns(row):
                below = [(line, cells) for line, cells in rows if cells != row]
                while below and _FOOTER.fullmatch(next(filter(None, below[-1][1]))):
                    below.pop()
                return columns, below
    raise UsageError(
        f"{path} has no header row that names an image and a box.",
        "Give COCO JSON, or a CSV file with the columns image,x0,y0,x1,y1 and optionally score.",
    )


def _columns(row: list[str]) -> _BoxColumns | None:
    header = [re.sub(r"\(.*\)", "", cell) for cell in row]  # without units, as in "x (px)"
    image = find_column(header, *_IMAGE)
    for names in _CORNERS + _CORNER_AND_SIZE:
        box = [column for name in names if (column := find_column(header, name)) is not None]
        if image is not None and len(box) == 4:
            score, category, angle = (find_column(header, *n) for n in (_SCORE, _CATEGORY, _ANGLE))
            return _BoxColumns(row, image, box, names in _CORNER_AND_SIZE, score, category, angle)
    return None


def _parse_row(
    row: list[str], columns: _BoxColumns, decimal_comma: bool
) -> tuple[str, list[_BoxRow]]:
    if any(row[len(columns.header) :]):
        raise ValueError(f"{len(row)} cells under {len(columns.header)} headings")

    def cell(index: int | None) -> str:
        return row[index] if index is not None and index < len(row) else ""

    def number(index: int) -> float:
        return _number(cell(index), columns.header[index], decimal_comma)

    key = cell(columns.image)
    if not key:
        raise ValueError("no image name")
    if not any(map(cell, columns.box)):
        return key, []
    if columns.angle is not None and cell(columns.angle) and number(columns.angle):
        heading = columns.header[columns.angle]
        raise ValueError(f"{heading} is not 0, and only the upright box around an object is read")
    x0, y0, x1, y1 = map(number, columns.box)
    if columns.has_size:
        x1, y1 = x0 + x1, y0 + y1
    if x1 < x0 or y1 < y0:
        raise ValueError("the box ends before it begins")
    score = number(columns.score) if columns.score is not None and cell(columns.score) else 1.0
    name = cell(columns.category).removeprefix("'")  # which keeps a name as text in spreadsheets
    return key, [((x0, y0, x1, y1), score, name or None)]


def _number(cell: str, heading: str, decimal_comma: bool) -> float:
    if "." in cell if decimal_comma else "," in cell:
        raise ValueError(f"{heading} is {cell!r}, which may have a decimal or a thousands mark")
    try:
        value = float(cell.replace(",", ".").removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{heading} is {cell!r}, not a number")
    return value / 100 if cell.endswith("%") else value
