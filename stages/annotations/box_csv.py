"""Reads a table with one box on each row."""

import io
import math
import re
from itertools import islice
from pathlib import Path

from findling.stages.annotations.records import THOUSANDS_OR_DECIMAL, Annotation, LabelledImage
from findling.stages.sources.delimited import SEPARATORS, find_column, read_rows
from findling.storage_schemas.errors import UsageError

# The headings that each column may have, in order of preference.
_HEADINGS = {
    "image": ("key", "image", "filename", "file", "path", "imagepath", "imagename", "imageid"),
    "name": ("name", "classname", "category", "categoryid", "cluster", "class", "label"),
    "score": ("score", "confidence", "conf", "probability", "prob"),
    "angle": ("angle", "rotation", "theta"),
}
_CORNERS = ("x0", "y0", "x1", "y1")
_CORNER_AND_SIZE = ("x0", "y0", "width", "height")
_BOX_HEADINGS = {
    ("x0", "y0", "x1", "y1"): _CORNERS,
    ("x1", "y1", "x2", "y2"): _CORNERS,
    ("xmin", "ymin", "xmax", "ymax"): _CORNERS,
    ("left", "top", "right", "bottom"): _CORNERS,
    ("x", "y", "w", "h"): _CORNER_AND_SIZE,
    ("x", "y", "width", "height"): _CORNER_AND_SIZE,
    ("left", "top", "width", "height"): _CORNER_AND_SIZE,
}
_HEADER_WITHIN = 50
_FOOTER = re.compile(r"```|(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)

_Row = tuple[int, list[str]]
"""A line's number and cells."""


def parse_box_csv(text: str, path: Path) -> list[LabelledImage]:
    """Return each image that the table names; a row with no coordinates names one with no box."""
    header, rows = _find_table(text, path)
    columns = _columns(header)
    numeric = {role: at for role, at in columns.items() if role not in ("image", "name")}
    numbers = (cell for _, row in rows for at, cell in enumerate(row) if at in numeric.values())
    decimal_comma = any("," in n and not THOUSANDS_OR_DECIMAL.fullmatch(n) for n in numbers)
    found: dict[str, list[Annotation]] = {}
    for line, row in rows:
        cells = {role: row[at] if at < len(row) else "" for role, at in columns.items()}
        annotations = found.setdefault(cells["image"], [])
        try:
            if any(row[len(header) :]):
                raise ValueError(f"{len(row)} cells under {len(header)} headings")
            if not cells["image"]:
                raise ValueError("no image name")
            if any(cells.get(role) for role in _CORNERS + _CORNER_AND_SIZE):
                values = {
                    role: _number(cells[role], header[at], decimal_comma)
                    for role, at in numeric.items()
                    if cells[role] or role not in ("score", "angle")
                }
                annotations.append(_annotation(values, cells.get("name", "")))
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}.", "Correct that row.") from None
    return [LabelledImage.of(key, annotations) for key, annotations in found.items()]


def _find_table(text: str, path: Path) -> tuple[list[str], list[_Row]]:
    """Find the header, under any title, by trying each separator; return it and the rows below."""
    for separator in SEPARATORS:
        rows = (row for row in read_rows(io.StringIO(text), str(path), separator) if any(row[1]))
        for _, row in islice(rows, _HEADER_WITHIN):
            if _columns(row):
                below = [(line, cells) for line, cells in rows if cells != row]
                while below and _FOOTER.fullmatch(next(filter(None, below[-1][1]))):
                    below.pop()
                return row, below
    raise UsageError(
        f"{path} has no header row that names an image and a box.",
        "Give COCO JSON, or a CSV file with the columns image,x0,y0,x1,y1 and optionally score.",
    )


def _columns(row: list[str]) -> dict[str, int]:
    """Return each role's column; nothing unless the row heads an image and a box."""
    header = [re.sub(r"\(.*\)", "", cell) for cell in row]  # without units, as in "x (px)"
    for headings, roles in _BOX_HEADINGS.items():
        wanted = _HEADINGS | {role: (each,) for role, each in zip(roles, headings, strict=True)}
        found = {role: find_column(header, *names) for role, names in wanted.items()}
        if all(found[role] is not None for role in ("image", *roles)):
            return {role: at for role, at in found.items() if at is not None}
    return {}


def _annotation(values: dict[str, float], name: str) -> Annotation:
    if values.get("angle"):
        raise ValueError("angle is not 0, and only the upright box around an object is read")
    x0, y0 = values["x0"], values["y0"]
    x1 = values["x1"] if "x1" in values else x0 + values["width"]
    y1 = values["y1"] if "y1" in values else y0 + values["height"]
    if x1 < x0 or y1 < y0:
        raise ValueError("the box ends before it begins")
    name = re.sub(r"^'(?=\W)", "", name)  # the mark that keeps `=x` as text in a spreadsheet
    return Annotation((x0, y0, x1, y1), name, values.get("score", 1.0))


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
