"""Fetches images' bytes, from files or containers: ahead, in threads, and with a time limit."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import groupby, islice

from findling.stages.decoding.images import IMAGE_SUFFIXES, formats_like
from findling.stages.sources.containers import Container, Content, RangedFile, Tar, Zip
from findling.stages.sources.rows import ListedFile, Part, locate, suffix
from findling.stages.sources.stacks import Stack
from findling.stages.sources.video import Video
from findling.storage_schemas.errors import FindlingError, UnreachableError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.connections import is_s3, is_web
from findling.storage_schemas.io.files import explained, filesystem
from findling.storage_schemas.io.locations import is_url

READ_AHEAD = 4
AHEAD_UP_TO_BYTES = 50_000_000
PEEK_ABOVE_BYTES = 1_000_000
MAX_REQUEST_BYTES, MAX_GAP_BYTES = 16_000_000, 2_000_000
"""One request covers remote parts that lie this near each other, up to that size."""

Outcome = Content | FindlingError
CONTAINERS: dict[str, type[Container]] = {
    ".tar": Tar,
    ".zip": Zip,
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf8"), Stack),
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv"), Video),
    **dict.fromkeys((".flv", ".mpg", ".mpeg", ".mts", ".m2ts"), Video),
}


def read_file(
    location: str, seconds: float, patient: bool, start: int | None = None, end: int | None = None
) -> bytes:
    limit = seconds if is_web(location) else math.inf  # S3's client notices silence by itself
    fs, path = filesystem(location, patient=patient, seconds=limit)
    try:
        with explained("read", location):
            return bytes(fs.cat_file(path, start=start, end=end))
    except FileNotFoundError:  # it was listed, so this may be a mount that is briefly away
        raise UnreachableError(f"Cannot read {location}: no such file.") from None


def open_container(base: str, file: ListedFile, seconds: float, patient: bool) -> Container:
    read_range = partial(read_file, locate(base, file.key), seconds, patient)
    return CONTAINERS[suffix(file.key)](RangedFile(read_range, file.size))


def _whole_file(base: str, file: ListedFile, seconds: float, patient: bool) -> Outcome:
    """Return a file's bytes, or just the first 32 of a large file that is clearly no image."""
    read = partial(read_file, locate(base, file.key), seconds, patient)
    is_doubtful = file.size > PEEK_ABOVE_BYTES and suffix(file.key) not in IMAGE_SUFFIXES
    data = read(0, 32) if is_doubtful else b""
    if not is_doubtful or formats_like(data):
        data = read()
    return Content(data, hash64(data))


def _next_part(container: Container, parts: Sequence[Part], is_remote: bool) -> Outcome:
    """Return the first of `parts`. If it takes a request, that also covers the next few."""
    start = end = parts[0].offset
    for part in parts[: None if is_remote else 0]:
        if not start <= part.offset <= min(end + MAX_GAP_BYTES, start + MAX_REQUEST_BYTES):
            break
        end = part.offset + part.size
    container.file.ahead = min(end - start, MAX_REQUEST_BYTES)
    try:
        with container.explained():
            return container.read(parts[0])
    finally:
        if len(parts) == 1:
            container.close()


def _start(read: Callable[[], Outcome], seconds: float, *after: Future[Outcome]) -> Future[Outcome]:
    """Read in a daemon thread: a read stuck in the kernel cannot be stopped, only abandoned."""
    future: Future[Outcome] = Future()

    def run() -> None:
        wait(after)
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    if seconds < threading.TIMEOUT_MAX:
        threading.Thread(target=run, daemon=True).start()
    else:  # there is no time limit, and a thread costs more than a small file
        run()
    return future


def _start_each(
    base: str, files: Sequence[ListedFile], seconds: float, patient: bool
) -> Iterator[Future[Outcome]]:
    """Consecutive parts of one container share it, and so are read in turn."""
    for file, rows in groupby(files, lambda row: row.file):
        run, last = list(rows), list[Future[Outcome]]()
        if not (parts := [part for row in run if (part := row.part)]):
            read = partial(_whole_file, base, file, seconds, patient)
            yield from (_start(read, seconds) for _ in run)
            continue
        container = open_container(base, file, seconds, patient)
        for index in range(len(parts)):
            read = partial(_next_part, container, parts[index:], is_url(locate(base, file.key)))
            last = [_start(read, seconds, *last)]
            yield last[0]


def fetch(
    base: str, files: Sequence[ListedFile], seconds: float, *, patient: bool = True
) -> Iterator[Outcome]:
    """Yield each image's bytes in order, or the error if it cannot be read within `seconds`.

    Time during which a file's server is down does not count. See `filesystem` for `patient`.
    """
    started = _start_each(base, files, seconds, patient)
    is_large = any(file.size > AHEAD_UP_TO_BYTES for file in files)
    ahead = deque(islice(started, 1 if is_large else READ_AHEAD))
    for file in files:
        location = locate(base, file.file.key)
        try:
            yield ahead.popleft().result(None if is_s3(location) or is_web(location) else seconds)
        except TimeoutError:
            yield UnreachableError(f"Cannot read {location}: timed out after {seconds:g} seconds.")
        except FindlingError as error:
            yield error
        ahead.extend(islice(started, 1))
