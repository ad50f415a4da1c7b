"""Plain text for people. File names are data: they never act as markup or as control codes."""

import io
import json
import logging
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

log = logging.getLogger("findling")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[object]], indent: int = 0) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say(" " * indent + "  ".join(padded).rstrip())


def say_choices(summaries: Mapping[str, str]) -> None:
    """Say what each stage chose, if anything."""
    for stage, summary in summaries.items():
        if summary:
            say(f"{stage.capitalize()}: {summary}.")


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class StderrHandler(logging.Handler):
    """Looks standard error up each time, since progress bars redirect it while they show."""

    def emit(self, record: logging.LogRecord) -> None:
        is_plain = sys.stderr.isatty() or record.levelno >= logging.ERROR
        stamp = "" if is_plain else time.strftime("%H:%M:%S ")
        print(stamp + printable(record.getMessage()), file=sys.stderr, flush=True)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        event = {"time": moment, "level": record.levelname.lower(), "event": "message"}
        return json.dumps(event | {"message": record.getMessage()} | vars(record).get("fields", {}))


class _LoggedStream(io.TextIOBase):
    def write(self, text: str) -> int:
        if line := text.strip(" \n"):
            log.warning("%s", line)
        return len(text)


def log_as_json() -> None:
    """Make each line of standard error a JSON event, even what other libraries print there."""
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.handlers[0].setFormatter(_JsonFormatter())
    log.setLevel(logging.DEBUG)
    sys.stderr = _LoggedStream()
    sys.excepthook = lambda *error: log.error("%s", "".join(traceback.format_exception(*error)))
