"""Folders that findling writes into: only new ones, empty ones, or its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from findling.storage_schemas.errors import StorageError, UsageError
from findling.storage_schemas.files import Files, explained, filesystem
from findling.storage_schemas.locations import OUTPUT_MARKER


def claim(files: Files, kind: str) -> bool:
    """Mark an empty folder as ours and return True, or check the mark of an earlier `kind`."""
    mark = f"{kind}\n".encode()
    try:
        opened, path = filesystem(files.url, patient=False)
        with explained("read", files.url):
            if opened.isfile(path):
                raise UsageError(f"{files.url} is a file.", f"A {kind} needs a folder.")
        if files.read(OUTPUT_MARKER) == mark:
            return False
        if set(files.names()) - {".DS_Store"}:
            raise UsageError(
                f"{files.url} is not empty, and is not an earlier findling {kind}.",
                "Choose a new or an empty folder.",
            )
        files.write(OUTPUT_MARKER, mark)
    except StorageError as error:
        raise error.at_start() from None
    except OSError as error:  # such as a link to a disk that is not mounted
        raise UsageError(f"Cannot make {files.url}: {error.strerror}.", "Check the path.") from None
    return True


@contextlib.contextmanager
def claiming(folder: Path, kind: str) -> Iterator[None]:
    """Mark `folder` as holding a findling `kind`; the block then prepares it."""
    claim(Files(str(folder.absolute())), kind)
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write the {kind} to {folder}: {error.strerror or error}.",
            "Choose a folder that you may write to.",
        ) from None
