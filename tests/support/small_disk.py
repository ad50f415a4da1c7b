"""A folder whose free space can be set: a real tmpfs, or one that only Python's writes feel."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def ballast(folder, room):
    """Leave `room` bytes free on the small disk that is mounted at `folder`."""
    path = folder / "ballast"
    path.write_bytes(bytes(max(shutil.disk_usage(folder).free - room, 0)))
    try:
        yield
    finally:
        path.unlink()


def _used(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


@contextlib.contextmanager
def quota(folder, room):
    """Fail this process's writes once `folder` has grown by more than `room` bytes."""
    limit, real_open = _used(folder) + room, open

    class Limited:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            if _used(folder) + len(data) > limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data)

    def limited_open(path, mode="r", *arguments, **options):
        file = real_open(path, mode, *arguments, **options)
        is_limited = mode in ("wb", "xb") and Path(str(path)).is_relative_to(folder)
        return Limited(file) if is_limited else file

    with mock.patch("builtins.open", limited_open), mock.patch("io.open", limited_open):
        yield
