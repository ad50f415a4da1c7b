"""Reads source files ahead of their use, and gives up on those that never arrive."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import islice

from findling.stages.decoding import IMAGE_SUFFIXES, formats_like
from findling.storage_schemas.errors import StorageError, UnreachableError
from findling.storage_schemas.files import explained, filesystem

READ_AHEAD = 4
AHEAD_UP_TO_BYTES = 50_000_000
PEEK_ABOVE_BYTES = 1_000_000
WEB_ATTEMPTS = 3
"""S3 has retries of its own; plain HTTP has none."""


def read_file(location: str, size: int = 0) -> bytes:
    """Return a file; or only its start, if it is large and neither name nor start is an image's."""
    opened, path = filesystem(location)
    retries = WEB_ATTEMPTS - 1 if location.startswith("http") else 0
    while True:
        try:
            with explained("read", location):
                if size > PEEK_ABOVE_BYTES and not location.lower().endswith(tuple(IMAGE_SUFFIXES)):
                    start = bytes(opened.cat_file(path, start=0, end=32))
                    if not formats_like(start):
                        return start
                return bytes(opened.cat_file(path))
        except FileNotFoundError:  # it was listed, so its folder or mount may be what has gone
            raise UnreachableError(f"Cannot read {location}: no such file.") from None
        except UnreachableError:
            if not retries:
                raise
            retries -= 1
            time.sleep(1)


def _start(location: str, size: int) -> Future[bytes]:
    """Read in a daemon thread: a read stuck in the kernel cannot be stopped, only abandoned."""
    future: Future[bytes] = Future()

    def read() -> None:
        try:
            future.set_result(read_file(location, size))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return future


def fetch(
    locations: Sequence[str], sizes: Sequence[int], seconds: float
) -> Iterator[bytes | StorageError]:
    """Yield each file's bytes in order, or why they could not be had within `seconds`."""
    started = (
        (location, _start(location, size)) for location, size in zip(locations, sizes, strict=True)
    )
    ahead = deque(islice(started, 1 if max(sizes, default=0) > AHEAD_UP_TO_BYTES else READ_AHEAD))
    while ahead:
        location, future = ahead.popleft()
        try:
            yield future.result(seconds)
        except TimeoutError:
            yield UnreachableError(f"Cannot read {location}: timed out after {seconds:g} seconds.")
        except StorageError as error:
            yield error
        ahead.extend(islice(started, 1))
