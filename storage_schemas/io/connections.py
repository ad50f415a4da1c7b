"""Opens the fsspec filesystem of a path or URL. Remote requests are retried as retry.py decides."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import io
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io import retry
from findling.storage_schemas.io.error_translation import translate
from findling.storage_schemas.io.locations import is_url

INTERRUPTED_SECONDS = 1.5
"""How long a request may delay an exit after Ctrl-C."""

_connecting = threading.Lock()
_services: dict[object, retry.ServiceHealth] = {}


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def filesystem(
    url: str,
    *,
    patient: bool = True,
    seconds: float = math.inf,
    before_retry: Callable[[], None] | None = None,
) -> tuple[Any, str]:
    """Return fsspec's filesystem for a URL or path, and the path within it.

    An outage is waited out only if the service is known to exist: it has answered this process, or
    the caller says so with `patient`. `seconds` limits each attempt. Credentials come from the
    process's own environment, so that none travels with a task.
    """
    if not is_url(url):
        return fsspec.filesystem("file"), url
    remote = _RetryingFilesystem("/".join(url.split("/")[:3]), patient, seconds, before_retry)
    try:
        return remote, remote._strip_protocol(url)
    except (ValueError, ImportError) as error:
        raise UsageError(f"Cannot open {url}: {error}.", "Check the URL's scheme.") from None


def _aws_variables() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))


def _credential_files() -> tuple[tuple[int, ...], ...]:
    """Return a key that changes with the AWS files, which a client reads only when created."""
    stats = []
    for variable, name in (("SHARED_CREDENTIALS", "credentials"), ("CONFIG", "config")):
        path = os.environ.get(f"AWS_{variable}_FILE", f"~/.aws/{name}")
        with contextlib.suppress(OSError):
            info = os.stat(os.path.expanduser(os.path.expandvars(path)))
            stats.append((info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
    return tuple(stats)


def _may_refresh() -> bool:
    return "AWS_ACCESS_KEY_ID" not in os.environ and bool(_credential_files())


@functools.lru_cache(64)
def _connect(root: str, anonymous: bool, *_credentials: object) -> Any:
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if is_web(root):
        options["client_kwargs"] = {"trust_env": True}  # HTTP_PROXY, HTTPS_PROXY and NO_PROXY
    if not is_s3(root):
        return fsspec.core.url_to_fs(root, **options)[0]
    # One quick retry, so that a long upload need not start again for one lost part.
    retries = {"mode": "standard", "total_max_attempts": 2}
    # Any more concurrency within a file costs a HEAD request before each GET.
    options |= {"anon": anonymous, "max_concurrency": 1, "config_kwargs": {"retries": retries}}
    fs = fsspec.core.url_to_fs(root, **options)[0]
    fs.retries = 1
    return fs


@dataclass(frozen=True)
class _RetryingFilesystem:
    """Wraps an fsspec filesystem, and retries the calls that fail with a transient error."""

    root: str
    patient: bool
    seconds: float
    before_retry: Callable[[], None] | None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self._connection(), name)
        is_request = callable(found) and not name.startswith("_")
        return functools.partial(self._request, name) if is_request else found

    # fsspec's own forms of these two would take an outage for an absent file.
    def exists(self, path: str) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def open(self, path: str, mode: str = "rb", **text_options: Any) -> Any:
        """Open a file for reading, so that each read is retried like any other request."""
        file = AbstractBufferedFile(self, path, mode[0] + "b", size=self.info(path)["size"])
        return file if "b" in mode else io.TextIOWrapper(file, **text_options)

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError as error:
            if translate(error, "read", path):
                raise
            return None

    def _credentials(self) -> tuple[object, ...]:
        # Variables are part of the cache key, so a notebook can correct one and try again.
        return (_aws_variables(), _credential_files()) if is_s3(self.root) else ()

    def _connection(self, *, anonymous: bool = False) -> Any:
        credentials = self._credentials()
        with _connecting:
            return _connect(self.root, anonymous, *credentials)

    def _request(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        identity = _aws_variables() if is_s3(self.root) else self.root
        service = _services.setdefault(identity, retry.ServiceHealth())
        web_path = arguments[0] if is_web(self.root) else ""
        probe = functools.partial(self._attempt, "info")
        policy = retry.RetryPolicy(service, self.root, self.patient, web_path, probe, _may_refresh)
        while True:
            credentials = self._credentials()
            try:
                result = self._attempt(method, *arguments, **options)
            except Exception as error:
                delay = 0.0 if self._credentials() != credentials else policy.delay_after(error)
                if delay is None:
                    raise
                failure = error
            else:
                service.record_answer()
                service.has_worked, service.known_path = True, web_path
                return result
            if not retry.pause(delay):  # not in the handler, which would hide an interrupt
                raise failure
            if self.before_retry:
                self.before_retry()

    def _attempt(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        """Make one call. With no S3 credentials it goes unsigned, which a public bucket allows."""
        try:
            return self._call(self._connection(), method, *arguments, **options)
        except Exception as error:
            if type(error).__name__ == "NoCredentialsError":
                with contextlib.suppress(PermissionError):
                    unsigned = self._connection(anonymous=True)
                    return self._call(unsigned, method, *arguments, **options)
            raise

    def _call(self, fs: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
        """Unlike fsspec's blocking calls, this stops on a timeout or Ctrl-C."""
        coroutine = getattr(fs, f"_{method}", None)
        if not inspect.iscoroutinefunction(coroutine):
            return getattr(fs, method)(*arguments, **options)
        started = time.monotonic()
        future = asyncio.run_coroutine_threadsafe(coroutine(*arguments, **options), fs.loop)
        try:
            while not concurrent.futures.wait([future], retry.POLL_SECONDS).done:
                limit = INTERRUPTED_SECONDS if retry.is_interrupted() else self.seconds
                if time.monotonic() - started > limit:
                    raise TimeoutError(f"timed out after {limit:g} seconds")
            return future.result()
        finally:
            future.cancel()
