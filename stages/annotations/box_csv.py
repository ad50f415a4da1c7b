"""Reads predictions from a table with one box on each row."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from findling.stages.annotations.records import Candidate, PredictedImage, refuse_fractions
from findling.storage_schemas.errors import UsageError

# Headings are compared in lower case, without spaces or punctuation. The first match wins.
_IMAGE = ("key", "image", "filename", "file", "path", "imagepath", "imagename", "imageid")
_SCORE = ("score", "confidence", "conf", "probability", "prob")
_CATEGORY = ("category", "categoryid", "cluster", "class", "label")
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


@dataclass(frozen=True)
class _Columns:
    header: list[str]
    image: int
    box: list[int]
    has_size: bool
    score: int | None
    category: int | None
    angle: int | None


def parse_box_csv(text: str, path: Path) -> list[PredictedImage]:
    """Return each image that the table names; a row with no coordinates names one with no box."""
    try:
        columns, rows = _find_table(text, path)
    except csv.Error as error:
        raise UsageError(f"{path} is not a valid CSV file: {error}.", "Check its quotes.") from None
    numeric = [*columns.box, *([] if columns.score is None else [columns.score])]
    decimal_comma = any(
        "," in cell and not _THOUSANDS_OR_DECIMAL.fullmatch(cell)
        for _, row in rows
        for index, cell in enumerate(row)
        if index in numeric
    )
    found: dict[str, list[Candidate]] = {}
    for line, row in rows:
        try:
            key, candidates = _parse_row(row, columns, decimal_comma)
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}.", "Correct that row.") from None
        found.setdefault(key, []).extend(candidates)
    refuse_fractions(
        max((max(each.box) for row in found.values() for each in row), default=0), path
    )
    return [PredictedImage.ranked(key, candidates) for key, candidates in found.items()]


def _find_table(text: str, path: Path) -> tuple[_Columns, list[tuple[int, list[str]]]]:
    """Find the header, under any title, by trying each separator; return the rows below it."""
    for separator in ",;\t|":
        rows = _rows(text, separator)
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


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _columns(row: list[str]) -> _Columns | None:
    headings = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in row]

    def find(names: Sequence[str]) -> int | None:
        return next((headings.index(name) for name in names if name in headings), None)

    image = find(_IMAGE)
    for names in _CORNERS + _CORNER_AND_SIZE:
        if image is not None and set(names) <= set(headings):
            box = [headings.index(name) for name in names]
            has_size = names in _CORNER_AND_SIZE
            return _Columns(row, image, box, has_size, find(_SCORE), find(_CATEGORY), find(_ANGLE))
    return None


def _parse_row(
    row: list[str], columns: _Columns, decimal_comma: bool
) -> tuple[str, list[Candidate]]:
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
    return key, [Candidate((x0, y0, x1, y1), score, cell(columns.category) or None)]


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
