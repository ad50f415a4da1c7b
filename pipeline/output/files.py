"""Opens outputs: a file appears whole or not at all, and a folder is new, empty or our own."""

import contextlib
import errno
import io
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from findling.storage_schemas.errors import DiskFullError, FindlingError, StorageError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files, explained, filesystem
from findling.storage_schemas.io.locations import OUTPUT_MARKER, Location, absolute, is_url

Signature = str | re.Pattern[bytes]
"""How to recognise a file that findling wrote: its opening, or a pattern near either end."""
_END_BYTES = 256

STAGING = ".findling-staging"
DRAFT = ".findling-draft"
"""The private working folders of an export and of a report."""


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


def claim(files: Files, kind: str) -> bool:
    """Mark an empty folder as ours and return True, or check the mark of an earlier `kind`.

    A folder is empty if it has only the hidden files of a command that was cut short.
    """
    mark = f"{kind}\n".encode()
    try:
        opened, path = filesystem(files.url, patient=False)
        with explained("read", files.url):
            if opened.isfile(path):
                raise UsageError(f"{files.url} is a file.", f"A {kind} needs a folder.")
        if files.read(OUTPUT_MARKER) == mark:
            return False
        names = set(files.names())
        partials = {name for name in names if name.endswith(PARTIAL_SUFFIX)}
        unfinished = names & {STAGING, DRAFT}
        leftovers = partials | (unfinished and unfinished | {OUTPUT_MARKER})
        if names - leftovers - {".DS_Store"}:
            raise UsageError(
                f"{files.url} is not empty, and is not an earlier findling {kind}.",
                "Choose a new or an empty folder.",
            )
        for name in partials:
            if name.startswith(OUTPUT_MARKER):  # another may still be being written
                files.remove(name)
        for name in unfinished:
            files.remove_folder(name)
        files.write(OUTPUT_MARKER, mark)
    except StorageError as error:
        raise error.at_start() from None
    except OSError as error:  # such as a link to a disk that is not mounted
        raise UsageError(f"Cannot make {files.url}: {error.strerror}.", "Check the path.") from None
    return True


@contextlib.contextmanager
def claiming(folder: Path, kind: str) -> Iterator[None]:
    """Mark `folder` as holding a findling `kind`, and explain any OSError in the `with` body."""
    claim(Files(str(folder.absolute())), kind)
    try:
        yield
    except OSError as error:
        cause = f"Cannot write the {kind} to {folder}: {error.strerror or error}."
        raise unwritable(error, cause, "Choose a folder that you may write to.") from None


def unwritable(error: OSError, cause: str, remedy: str) -> UsageError | DiskFullError:
    """Return the error for a failed write. `remedy` is for any cause but a full disk."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(cause, "Free some space, then run it again.")
    return UsageError(cause, remedy)


def keep_access(old: Path, new: Path) -> None:
    """Copy the permissions, group and owner of `old`, if it exists, to `new`."""
    # Only root may give a file away, and some mounts have no owners or modes to set.
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            was = old.stat()
            os.chown(new, -1, was.st_gid)
            os.chown(new, was.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)
