"""Streams JSON, XML and CSV, and escapes users' text so that no reader interprets it."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

Json = dict[str, Any]

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FORMULA = re.compile(r"\s*[-=+@＝＋－＠]")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/%eE+-]+")


def write_json_list(out: IO[str], records: Iterable[object]) -> None:
    out.write("[")
    for number, record in enumerate(records):
        out.write((",\n" if number else "\n") + json.dumps(record, allow_nan=False))
    out.write("\n]")


def element(tag: str, content: object = (), /, **attributes: object) -> Element:
    """Return an element that holds a list of elements, or else text."""
    node = Element(tag, {name: str(value) for name, value in attributes.items()})
    if isinstance(content, list | tuple):
        node.extend(content)
    else:
        node.text = str(content)
    return node


def fields(**values: object) -> list[Element]:
    return [element(tag, value) for tag, value in values.items()]


def xml(node: Element) -> str:
    """Serialise an element. XML cannot hold control characters, so they are written as `\\x07`."""
    ElementTree.indent(node)
    text = ElementTree.tostring(node, encoding="unicode")
    return _NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], text) + "\n"


def csv_header(columns: Sequence[str]) -> str:
    """Return the header line, after a byte-order mark that tells spreadsheets it is UTF-8.

    The needless quotes are a signature: a spreadsheet drops them on saving, so an edited table is
    not mistaken for an earlier export.
    """
    first, *others = columns  # bare, since a reader that keeps the mark would keep the quotes too
    return ",".join([f"\ufeff{first}", *(f'"{column}"' for column in others)]) + "\r\n"


def csv_rows(out: IO[str], columns: Sequence[str]) -> Callable[[Iterable[Sequence[object]]], None]:
    """Write the header, and return a function that writes rows."""
    out.write(csv_header(columns))
    return csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows


def path_cell(path: str) -> str:
    """Prefix `./` to a path that a spreadsheet would evaluate, or a reader would trim."""
    is_risky = _FORMULA.match(path) or _NUMBER_OR_DATE.fullmatch(path) or path[:1].isspace()
    return f"./{path}" if is_risky else path


def name_cell(name: str) -> str:
    return f"'{name}" if _FORMULA.match(name) or name.startswith("'") else name
