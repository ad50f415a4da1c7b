"""Reads delimited text, such as CSV and TSV: key lists, box tables and an export's image list."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from findling.storage_schemas.errors import UsageError

SEPARATORS = ",;\t|"
"""The separators to try on a table that someone else wrote, most likely first."""


def read_rows(
    lines: Iterable[str], name: str, separator: str, padding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. `name` is the file's, for errors.

    The characters in `padding` are stripped from each cell; by default, all whitespace is.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padding != "")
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
