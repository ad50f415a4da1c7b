"""Atomic writes to a local disk, which leave a complete file or none."""

import contextlib
import errno
import os
import shutil
import uuid
from pathlib import Path

PARTIAL_SUFFIX = ".findling-partial"


def replace(path: Path, data: bytes, *, durable: bool) -> None:
    """Write a temporary file and rename it to `path`, keeping the mode of any existing file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb") as file:
            # Before the data, which may be private. Some mounts have no modes to set.
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave a marker without its data
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable:
        _sync_folders_above(path)


def create(path: Path, data: bytes) -> None:
    """Write a new file, or raise FileExistsError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    try:
        path.write_bytes(data)
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def _sync_folders_above(path: Path) -> None:
    """Sync every parent folder, since an earlier write may have created one without syncing."""
    for folder in path.parents:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except PermissionError:  # someone else's folder, which we cannot have made
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS):  # not supported
                raise
        finally:
            os.close(descriptor)
        if os.path.ismount(folder):
            return
