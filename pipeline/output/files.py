"""Opens output files so that each appears complete or not at all."""

import contextlib
import io
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from findling.pipeline.output.folders import keep_access, unwritable
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, explained, filesystem
from findling.storage_schemas.io.locations import Location, absolute, is_url

Signature = str | re.Pattern[bytes]
"""How to recognise a file that findling wrote: its opening, or a pattern near either end."""
_END_BYTES = 256


@contextlib.contextmanager
def open_output(out: Location, signature: str) -> Iterator[IO[str]]:
    """As `open_binary_output`, for UTF-8 text."""
    with open_binary_output(out, signature) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()


@contextlib.contextmanager
def open_binary_output(out: Location, signature: Signature) -> Iterator[IO[bytes]]:
    """Yield a file that becomes `out`, a path or URL, if the `with` body succeeds.

    An existing `out` is replaced only if it is empty or has the `signature`.
    """
    address = absolute(out, "The output")
    refuse_foreign(address, signature)
    with replacing(address) as file:
        yield file
        refuse_foreign(address, signature)  # a file may have appeared meanwhile


def refuse_foreign(address: str, signature: Signature) -> None:
    opened, path = filesystem(address, patient=False)
    with contextlib.suppress(FileNotFoundError), explained("read", address):
        if not opened.exists(path):
            return
        info = opened.info(path)
        if info["type"] != "file":
            raise UsageError(f"{address} is not a file.", "Give the name of a file to write.")
        if not info["size"]:
            return
        if isinstance(signature, str):
            signature = re.compile(rb"\A" + re.escape(signature.encode()))
        starts = (0, max(info["size"] - _END_BYTES, 0))
        ends = b"".join(opened.cat_file(path, start=at, end=at + _END_BYTES) for at in starts)
        if not signature.search(ends):
            raise UsageError(
                f"{address} exists, and is not an earlier findling export of this format.",
                "Choose another name, or remove it.",
            )


@contextlib.contextmanager
def replacing(address: str) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces whatever is at `address`, if the body succeeds."""
    with explained("write", address):
        if not is_url(address):
            yield from _replace(address)
            return
        # To a local disk first, because closing a remote file publishes it even after an error.
        opened, path = filesystem(address)
        with tempfile.TemporaryDirectory(prefix="findling-") as folder:
            with open(f"{folder}/whole", "wb") as file:
                yield file
            opened.put_file(file.name, path)


def _replace(address: str) -> Iterator[IO[bytes]]:
    target = Path(address).resolve()
    prefix = f".{hash64(os.fsencode(target.name)):016x}."  # the name itself may be too long
    partial = target.with_name(f"{prefix}{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for stale in target.parent.glob(f"{prefix}*{PARTIAL_SUFFIX}"):  # of a killed command
            with contextlib.suppress(OSError):
                stale.unlink()
        partial.touch(0o600 if target.exists() else 0o666)
    except OSError as error:
        cause = f"Cannot write {address}: {error.strerror}."
        raise unwritable(error, cause, "Check the path and its permissions.") from None
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not partial.exists():
            raise FindlingError(f"Another command is writing {address}.", "Run one at a time.")
        keep_access(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
