"""Folders that findling writes into: only new ones, empty ones, or its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.locations import OUTPUT_MARKER


@contextlib.contextmanager
def claiming(folder: Path, kind: str) -> Iterator[None]:
    """Mark `folder` as holding a findling `kind`; the block then prepares it."""
    marker, content = folder / OUTPUT_MARKER, f"{kind}\n".encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = all(file.name == ".DS_Store" for file in folder.iterdir())
        if not (is_empty or (marker.is_file() and marker.read_bytes() == content)):
            raise UsageError(
                f"{folder} is not empty, and is not an earlier findling {kind}.",
                "Choose a new or an empty folder.",
            )
        marker.write_bytes(content)
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write the {kind} to {folder}: {error.strerror or error}.",
            "Choose a folder that you may write to.",
        ) from None
