"""Prefetches source files in threads, with a time limit for each."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice

from findling.stages.decoding.images import IMAGE_SUFFIXES, formats_like
from findling.stages.sources.listing import ListedFile, locate
from findling.storage_schemas.errors import StorageError, UnreachableError
from findling.storage_schemas.io.connections import is_s3, is_web
from findling.storage_schemas.io.files import explained, filesystem

READ_AHEAD = 4
AHEAD_UP_TO_BYTES = 50_000_000
PEEK_ABOVE_BYTES = 1_000_000


def read_file(
    location: str, size: int = 0, seconds: float = math.inf, patient: bool = True
) -> bytes:
    """Return a file's bytes, or just the first 32 of a large file that is clearly no image."""
    limit = seconds if is_web(location) else math.inf  # S3's client notices silence by itself
    fs, path = filesystem(location, patient=patient, seconds=limit)
    try:
        with explained("read", location):
            if size > PEEK_ABOVE_BYTES and not location.lower().endswith(tuple(IMAGE_SUFFIXES)):
                start = bytes(fs.cat_file(path, start=0, end=32))
                if not formats_like(start):
                    return start
            return bytes(fs.cat_file(path))
    except FileNotFoundError:  # it was listed, so this may be a mount that is briefly away
        raise UnreachableError(f"Cannot read {location}: no such file.") from None


def _start(read: Callable[[], bytes], seconds: float) -> Future[bytes]:
    """Read in a daemon thread: a read stuck in the kernel cannot be stopped, only abandoned."""
    future: Future[bytes] = Future()

    def run() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    if seconds < threading.TIMEOUT_MAX:
        threading.Thread(target=run, daemon=True).start()
    else:  # there is no time limit, and a thread costs more than a small file
        run()
    return future


def fetch(
    base: str, files: Sequence[ListedFile], seconds: float, *, patient: bool = True
) -> Iterator[bytes | StorageError]:
    """Yield each file's bytes in order, or the error if it cannot be read within `seconds`.

    Time during which a file's server is down does not count. See `filesystem` for `patient`.
    """
    locations, sizes = [locate(base, file.key) for file in files], [file.size for file in files]
    started = (
        (location, _start(partial(read_file, location, size, seconds, patient), seconds))
        for location, size in zip(locations, sizes, strict=True)
    )
    ahead = deque(islice(started, 1 if max(sizes, default=0) > AHEAD_UP_TO_BYTES else READ_AHEAD))
    while ahead:
        location, future = ahead.popleft()
        try:
            yield future.result(None if is_s3(location) or is_web(location) else seconds)
        except TimeoutError:
            yield UnreachableError(f"Cannot read {location}: timed out after {seconds:g} seconds.")
        except StorageError as error:
            yield error
        ahead.extend(islice(started, 1))
