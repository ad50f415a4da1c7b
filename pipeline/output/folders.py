"""Folders that findling writes into: only new ones, empty ones, or its own."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from findling.storage_schemas.errors import DiskFullError, StorageError, UsageError
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files, explained, filesystem
from findling.storage_schemas.io.locations import OUTPUT_MARKER

STAGING = ".findling-staging"
DRAFT = ".findling-draft"
"""The private working folders of an export and of a report."""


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
