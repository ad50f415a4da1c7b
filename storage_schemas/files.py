"""Bytes on a disk or in object storage, with atomic writes and errors that name their cause."""

import contextlib
import errno
import functools
import os
import posixpath
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from findling.storage_schemas import disk
from findling.storage_schemas.disk import PARTIAL_SUFFIX as PARTIAL_SUFFIX
from findling.storage_schemas.errors import (
    CredentialsError,
    DiskFullError,
    ReadOnlyError,
    StorageError,
    UnreachableError,
    UsageError,
)
from findling.storage_schemas.locations import is_url

T = TypeVar("T")
R = TypeVar("R")
Entry = tuple[str, Mapping[str, Any]]

_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_PASSING_STATUS = {408, 409, 429, 500, 502, 503, 504}
_connecting = threading.Lock()


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map in threads, in order: small requests are mostly waiting."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def filesystem(url: str, *, patient: bool = True) -> tuple[Any, str]:
    """Return fsspec's filesystem for a URL or path, and the path within it.

    Credentials come from the process's own environment, so that none travels with a task.
    """
    if not is_url(url):
        return fsspec.filesystem("file"), url
    service = "/".join(url.split("/")[:3])
    # Keyed on the variables, so that a notebook can correct a credential and try again.
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    try:
        with _connecting:
            opened = _connect(service, patient, variables)
    except (ValueError, ImportError) as error:
        raise UsageError(f"Cannot open {url}: {error}.", "Check the URL's scheme.") from None
    return opened, opened._strip_protocol(url)


@functools.lru_cache(64)
def _connect(service: str, patient: bool, _variables: object) -> Any:
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if service.startswith(("s3://", "s3a://")):
        retries = {"mode": "standard", "total_max_attempts": 10 if patient else 5}
        # Any more concurrency within a file costs a HEAD request before each GET.
        options |= {"max_concurrency": 1, "config_kwargs": {"retries": retries}}
    return fsspec.core.url_to_fs(service, **options)[0]


def objects_below(url: str, *, recursive: bool, patient: bool = True) -> Iterator[Entry]:
    """Yield the objects below a prefix, each by its relative key, with fsspec's details.

    S3 is read a page at a time: fsspec would hold a kilobyte for every object.
    """
    opened, path = filesystem(url, patient=patient)
    if not url.startswith(("s3://", "s3a://")):
        found = opened.find(f"{path}/", None if recursive else 1, detail=True)
        for name, info in found.items():
            if name.startswith(f"{path}/") and info["type"] == "file":
                yield name.removeprefix(f"{path}/"), info
        return
    bucket, _, prefix = f"{path}/".partition("/")
    request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
    while True:
        page = opened.call_s3("list_objects_v2", **request, **opened.req_kw)
        for info in page.get("Contents", ()):
            yield info["Key"].removeprefix(prefix), info | {"size": info["Size"]}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


@contextlib.contextmanager
def explained(action: str, url: str) -> Iterator[None]:
    """Turn storage's many exceptions into ours. An absent or an existing file stays an OSError."""
    try:
        yield
    except Exception as error:
        translated = _translate(error, action, url)
        if translated is None:
            raise
        # The original holds the server's whole response, which can echo a token.
        raise translated from None


def _translate(error: Exception, action: str, url: str) -> Exception | None:
    origin = error.__cause__ or error
    response = getattr(origin, "response", None)
    reply = response if isinstance(response, dict) else {}
    code = reply.get("Error", {}).get("Code")
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", getattr(origin, "status", 0))
    ancestry = {kind.__name__ for kind in type(origin).__mro__}
    cause = f"Cannot {action} {url}: {getattr(error, 'strerror', None) or error}".rstrip(". ") + "."
    if code == "PreconditionFailed":
        return FileExistsError(url)
    if code == "NoSuchBucket":
        return UsageError(cause, "Check the bucket's name, or create it.")
    if code in _BAD_CREDENTIALS or ancestry & {"NoCredentialsError", "PartialCredentialsError"}:
        return CredentialsError(
            cause, "Check the credentials (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, or a role)."
        )
    network = {"ConnectionError", "TimeoutError", "HTTPClientError", "ResponseParserError"}
    network |= {"ClientConnectionError", "ClientPayloadError", "IncompleteReadError"}
    if status in _PASSING_STATUS or ancestry & network:
        return UnreachableError(cause, "Check the network and the service (AWS_ENDPOINT_URL).")
    if isinstance(error, FileNotFoundError | FileExistsError):
        return None
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT) or status == 507:
        return DiskFullError(
            cause, "Free some space (in a store, `findling clean` may), then run it again."
        )
    is_forbidden = isinstance(error, PermissionError) or number == errno.EROFS
    if is_forbidden and action in ("write", "delete"):
        return ReadOnlyError(cause, "Get permission to write there, or choose another place.")
    if isinstance(error, OSError) or ancestry & {"BotoCoreError", "ClientError"}:
        return StorageError(cause, "Check the path and its permissions.")
    return None


@dataclass(frozen=True)
class Files:
    """The files under one folder or prefix. Holds only the address, so it can go into a task."""

    url: str
    patient: bool = True
    """Whether to retry for minutes. A first contact gives up in seconds: it may be a typo."""

    @contextlib.contextmanager
    def _at(self, action: str, key: str) -> Iterator[tuple[Any, str]]:
        opened, root = filesystem(self.url, patient=self.patient)
        with explained(action, f"{self.url}/{key}".rstrip("/")):
            yield opened, f"{root}/{key}".rstrip("/")

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return a file's bytes, or None if it is absent."""
        with contextlib.suppress(FileNotFoundError), self._at("read", key) as (opened, path):
            return bytes(opened.cat_file(path, start=start, end=end))
        return None

    def write(self, key: str, data: bytes, *, durable: bool = False) -> None:
        """Replace a file at once, or not at all. A `durable` write also outlasts a power cut."""
        with self._at("write", key) as (opened, path):
            if is_url(self.url):
                opened.pipe_file(path, data)
            else:
                disk.replace(Path(path), data, durable=durable)

    def create(self, key: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several racing callers, one gets True."""
        with contextlib.suppress(FileExistsError), self._at("write", key) as (opened, path):
            if is_url(self.url):
                opened.pipe_file(path, data, mode="create")
            else:
                disk.create(Path(path), data)
            return True
        return False

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names of the files and folders directly in `folder`."""
        with contextlib.suppress(FileNotFoundError), self._at("list", folder) as (opened, path):
            if not is_url(self.url):
                return sorted(os.listdir(path))
            children = {child.rstrip("/") for child in opened.ls(path, detail=False)} - {path}
            return sorted(child.rpartition("/")[2] for child in children)
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below `folder`, by its key relative to `folder`."""
        with self._at("list", folder) as (opened, path):
            found = opened.find(path, detail=True)
            return {name[len(path) + 1 :]: info["size"] for name, info in sorted(found.items())}

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._at("delete", key) as (opened, path):
            opened.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        if is_url(self.url):
            concurrently(self.remove, [posixpath.join(folder, key) for key in self.sizes(folder)])
            return
        with contextlib.suppress(FileNotFoundError), self._at("delete", folder) as (_, path):
            shutil.rmtree(path)
