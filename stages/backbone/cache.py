"""A disk cache of the ONNX graphs built from a network's weights, shared by a machine's workers."""

import hashlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

log = logging.getLogger("findling")


def cache_folder() -> Path:
    return Path(os.environ.get("FINDLING_CACHE") or platformdirs.user_cache_dir("findling"))


def built_once(
    stem: str, endings: Sequence[str], build: Callable[[], Sequence[bytes]]
) -> Sequence[Path | bytes]:
    """Return the paths of cached files, first calling `build` if any is missing or damaged.

    If the cache cannot be written, return the files' contents instead.
    """
    folder, contents = cache_folder(), None
    paths, digests = [folder / f"{stem}{ending}" for ending in endings], folder / f"{stem}.sha256"
    if _are_intact(paths, digests):
        return paths
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{stem}.lock"):
            if not _are_intact(paths, digests):
                contents = build()
                listed = b"".join(_digest(io.BytesIO(content)) for content in contents)
                _write_all([*paths, digests], [*contents, listed])
    except OSError as error:
        log.warning(
            "Cannot keep the network in %s: %s. Each process builds it anew, until FINDLING_CACHE "
            "names a folder that can be written.",
            folder,
            error.strerror,
        )
        return contents or build()
    return paths


def _digest(file: io.BufferedReader | io.BytesIO) -> bytes:
    with file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}\n".encode()


def _are_intact(paths: Sequence[Path], digests: Path) -> bool:
    try:
        return digests.read_bytes() == b"".join(_digest(path.open("rb")) for path in paths)
    except OSError:
        return False


def _write_all(paths: Sequence[Path], contents: Sequence[bytes]) -> None:
    try:
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
    except OSError:
        for path in paths:  # on a full disk, the run needs the space
            path.unlink(missing_ok=True)
        raise


def packed(**arrays: Any) -> bytes:
    """Return the contents of an .npz file."""
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def unpacked(file: Path | bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(file) if isinstance(file, bytes) else file) as arrays:
        return dict(arrays)
