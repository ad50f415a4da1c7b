"""Reads delimited text, such as CSV and TSV, and key lists, which may be one of its columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import refuse_secret

SEPARATORS = ",;\t|"
"""The separators to try on a table that someone else wrote, most likely first."""
_REMEDY = "Give a folder, an image, archive or video, or UTF-8 text with a path on each line."
# A spreadsheet pads rows with separators when any other column was ever touched.
_PADDING = " \t\u00a0\ufeff,;"
_SUFFIXES = tuple(IMAGE_SUFFIXES)
_NAME_THEN_COLUMN = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})\"?[,;\t|]", re.I)
# The headings that the column of paths may have, in order of preference.
_HEADINGS = ["path", "filepath", "imagepath", "url", "imageurl", "uri", "file", "filename"]
_HEADINGS += ["image", "imagename", "key"]
_HEADER_WITHIN = 20


def read_rows(
    lines: Iterable[str], name: str, separator: str, padding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. `name` is the file's, for errors.

    The characters in `padding` are stripped from each cell; by default, all whitespace is.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [cell.strip(padding) for cell in row]
    except csv.Error as error:
        raise UsageError(f"{name} is not a valid table: {error}.", "Check its quotes.") from None


def find_column(header: Sequence[str], *names: str) -> int | None:
    """Return the column of the first of `names` that the header has.

    Headings are compared in lower case, without spaces or punctuation.
    """
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return next((headings.index(name) for name in names if name in headings), None)


def parse_key_list(data: bytes, name: str) -> list[str]:
    """Return the entries of the list called `name`, each once, in file order.

    Blank lines, padding, surrounding quotes and a leading `./` are dropped, and Windows
    separators become `/`. Opening lines with no `.` or `/` are dropped as a heading, if every
    later line has one. If the file is a table with a header, its column of paths is read.
    """
    if data.startswith(b"PAR1"):
        raise UsageError(f"{name} is a Parquet table.", "Save its column of paths as CSV.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name} is not UTF-8 text (line {line}).", _REMEDY) from None
    if "\0" in text:
        raise UsageError(f"{name} is not UTF-8 text: it holds NUL bytes.", _REMEDY)
    # Not `splitlines`, which also splits at characters that a file name may hold.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = [line for line in text.split("\n") if not line.startswith("```")]
    lines = _column_of_paths(lines, name) or lines
    entries = [entry for entry in dict.fromkeys(map(_clean, lines)) if entry]
    is_path = ["." in entry or "/" in entry for entry in entries]
    heading_lines = is_path.index(True) if any(is_path) else 0
    if all(is_path[heading_lines:]):
        del entries[:heading_lines]
    if not entries:
        raise UsageError(f"{name} lists no files.", _REMEDY)
    for entry in entries[:20]:  # each row of a table would be taken for a missing file
        is_one_name = entry.lower().endswith(_SUFFIXES) or ("://" in entry and "?" in entry)
        if _NAME_THEN_COLUMN.search(entry) and not is_one_name:
            remedy = "Head the column of paths `path`, or keep only that column."
            raise UsageError(f"{name} has several columns, as in {entry[:80]!r}.", remedy)
    for entry in entries:
        try:
            refuse_secret(entry, name)
        except UsageError as error:
            line = text.count("\n", 0, text.find(entry)) + 1
            raise UsageError(f"Line {line} of {error.cause}", error.remedy) from None
    return entries


def _column_of_paths(lines: list[str], name: str) -> list[str] | None:
    opening = islice((pair for pair in enumerate(lines) if pair[1].strip(_PADDING)), _HEADER_WITHIN)
    for (number, line), separator in product(opening, SEPARATORS):
        header = line.lower().split(separator)
        column = find_column(header, *_HEADINGS)
        names_an_image = any(suffix in line.lower() for suffix in _SUFFIXES)
        if column is not None and len(header) > 1 and not names_an_image:
            rows = read_rows(lines[number + 1 :], name, separator, padding=" ")
            paths = (row[column] for _, row in rows if len(row) > column)
            return [path for path in paths if path.lower() != header[column].strip('" ')]
    return None


def _clean(line: str) -> str:
    entry = line.strip(_PADDING)
    if len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "\"'":
        entry = entry[1:-1].replace('""', '"')
    if "\\" in entry and "/" not in entry:
        entry = entry.replace("\\", "/")
    return entry.removeprefix("./")
