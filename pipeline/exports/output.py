"""Opens the file of an export, so that it appears whole or not at all."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.files import PARTIAL_SUFFIX, explained, filesystem
from findling.storage_schemas.locations import Location, absolute, is_url


@contextlib.contextmanager
def open_output(out: Location, signature: str) -> Iterator[IO[str]]:
    """Yield a UTF-8 text file that becomes `out`, a path or URL, if the block ends well.

    An existing `out` is replaced only if it is empty or begins with `signature`, the opening
    that marks this format's files as findling's.
    """
    address = absolute(out, "The output")
    refuse_foreign(address, signature)
    opener = _upload if is_url(address) else _replace
    with explained("write", address), opener(address) as file:
        yield file
        refuse_foreign(address, signature)  # a long export gives one time to appear


def refuse_foreign(address: str, signature: str) -> None:
    opened, path = filesystem(address, patient=False)
    with contextlib.suppress(FileNotFoundError), explained("read", address):
        if not opened.exists(path):
            return
        info = opened.info(path)
        if info["type"] != "file":
            raise UsageError(f"{address} is not a file.", "Give the name of a file to write.")
        opening = signature.encode()
        if info["size"] and opened.cat_file(path, start=0, end=len(opening)) != opening:
            raise UsageError(
                f"{address} exists, and is not an earlier findling export of this format.",
                "Choose another name, or remove it.",
            )


@contextlib.contextmanager
def _replace(address: str) -> Iterator[IO[str]]:
    target = Path(address).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UsageError(
            f"Cannot write {address}: {error.strerror}.", "Check the path and its permissions."
        ) from None
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _upload(address: str) -> Iterator[IO[str]]:
    """Gather the text on disk: closing a remote file publishes it, even after an error."""
    opened, path = filesystem(address)
    with tempfile.TemporaryDirectory(prefix="findling-") as folder:
        whole = Path(folder, "export")
        with whole.open("w", encoding="utf-8", newline="") as file:
            yield file
        opened.put_file(str(whole), path)
