"""Normalises paths and URLs to the one form that is stored and sent to workers."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from findling.storage_schemas.errors import UsageError

Location = str | os.PathLike[str]

OUTPUT_MARKER = ".findling-output"
"""The catalog skips a folder that holds this file, so that output is never taken for input."""

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_SECRET = re.compile(
    r"://[^/?#]*:[^/?#]*@|^s3a?://[^/]*:.*@|^https?://[^/?#]*@"
    r"|[?&][\w-]*(signature|sig|token|credential|secret|password|api_?key)=",
    re.IGNORECASE,
)


def is_url(location: str) -> bool:
    return "://" in location and _SCHEME.match(location) is not None


def refuse_secret(location: str, what: str) -> None:
    """Raise if a URL holds a password or a token, since URLs are stored and logged."""
    if is_url(location) and _SECRET.search(location):
        raise UsageError(
            f"{what} has a password or a signature in its URL, which would be stored and logged.",
            "Remove it, and give credentials through the environment (AWS_ACCESS_KEY_ID, ...).",
        )


def absolute(location: Location, what: str) -> str:
    """Return an absolute local path, or a URL, without a trailing slash."""
    text = os.fspath(location)
    if not text.strip():
        raise UsageError(f"{what} is empty.", "Give a path or a URL.")
    refuse_secret(text, what)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


def local_path(location: Location, what: str) -> Path:
    path = absolute(location, what)
    if is_url(path):
        raise UsageError(f"{what} must be on this machine, not at {path}.", "Give a local path.")
    return Path(path)
