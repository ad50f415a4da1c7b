"""Reads source files ahead of their use, and gives up on those that never arrive."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import islice

from findling.storage_schemas.errors import StorageError, UnreachableError
from findling.storage_schemas.files import explained, filesystem

READ_AHEAD = 4
WEB_ATTEMPTS = 3
"""S3 has retries of its own; plain HTTP has none."""


def read_file(location: str) -> bytes:
    opened, path = filesystem(location)
    retries = WEB_ATTEMPTS - 1 if location.startswith("http") else 0
    while True:
        try:
            with explained("read", location):
                return bytes(opened.cat_file(path))
        except FileNotFoundError:
            raise StorageError(f"Cannot read {location}: no such file.") from None
        except UnreachableError:
            if not retries:
                raise
            retries -= 1
            time.sleep(1)


def _start(location: str) -> Future[bytes]:
    """Read in a daemon thread: a read stuck in the kernel cannot be stopped, only abandoned."""
    future: Future[bytes] = Future()

    def read() -> None:
        try:
            future.set_result(read_file(location))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return future


def fetch(locations: Iterable[str], seconds: float) -> Iterator[bytes | StorageError]:
    """Yield each file's bytes in order, or why they could not be had within `seconds`."""
    started = ((location, _start(location)) for location in locations)
    ahead = deque(islice(started, READ_AHEAD))
    while ahead:
        location, future = ahead.popleft()
        try:
            yield future.result(seconds)
        except TimeoutError:
            yield UnreachableError(f"Cannot read {location}: timed out after {seconds:g} seconds.")
        except StorageError as error:
            yield error
        ahead.extend(islice(started, 1))
