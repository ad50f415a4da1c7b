"""Retry with exponential backoff and jitter, for requests to S3 and other remote storage."""

import contextlib
import email.utils
import logging
import math
import random
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from findling.storage_schemas.errors import CredentialsError, UnreachableError
from findling.storage_schemas.io.error_translation import translate

OUTAGE_SECONDS = 600.0
WEB_OUTAGE_SECONDS = 300.0
FIRST_CONTACT_SECONDS = 6.0
"""The time limit for a service that has never answered, whose address may be a typo."""
CREDENTIALS_SECONDS = 60.0
"""How long to wait for another program to refresh an expired credentials file."""
MAX_BACKOFF_SECONDS = 5.0
FORGET_SECONDS = 120.0
POLL_SECONDS = 0.2
NOTICE_SECONDS = 1.0
WEB_ATTEMPTS = 3
"""Attempts for a file that fails while its web server serves others."""

log = logging.getLogger("findling")


@dataclass
class ServiceHealth:
    """A server's state, shared by a process's requests so that they wait out an outage once."""

    has_worked: bool = False
    known_path: str = ""
    """A file that the server has served. Asking for it again tests whether the server is up."""
    down_since: float = math.inf
    failed_at: float = -math.inf
    has_warned: bool = False

    def record_answer(self) -> None:
        self.down_since, self.has_warned = math.inf, False

    def record_failure(self, now: float) -> None:
        if now - self.failed_at > FORGET_SECONDS:
            self.record_answer()
        self.down_since, self.failed_at = min(self.down_since, now), now


@dataclass
class RetryPolicy:
    """Counts the failures of one request, and decides whether and when to try it again."""

    service: ServiceHealth
    root: str
    patient: bool
    web_path: str
    probe: Callable[[str], object]
    """Asks the server for a file's details, once."""
    may_refresh_credentials: Callable[[], bool]
    failures: int = 0
    own_failures: int = 0
    """The failures that happened while the server was serving other files."""
    first_failure: float = math.inf

    @property
    def is_known(self) -> bool:
        return self.patient or self.service.has_worked

    def delay_after(self, error: Exception) -> float | None:
        """Return the seconds until the next attempt, or None to give up."""
        problem = translate(error, "reach", self.root)
        if is_interrupted():
            return None
        if not isinstance(problem, UnreachableError | CredentialsError):
            self.service.record_answer()
            self.service.has_worked |= isinstance(error, FileNotFoundError) and not problem
            return None
        self.failures += 1
        requested = retry_after(error)
        if self.web_path and requested is None and self._server_works():
            self.service.record_answer()
            self.own_failures += WEB_ATTEMPTS if isinstance(error, TimeoutError) else 1
            return 1.0 if self.own_failures < WEB_ATTEMPTS else None
        service, now, wait = self.service, time.monotonic(), requested or 0
        service.record_failure(now)
        self.first_failure = min(self.first_failure, now)
        time_limit = self._time_limit(problem, has_retry_after=requested is not None)
        if now - min(service.down_since, self.first_failure) + wait >= time_limit:
            return None
        is_long = max(now - service.down_since, 0) + wait > NOTICE_SECONDS
        if time_limit > FIRST_CONTACT_SECONDS and is_long and not service.has_warned:
            service.has_warned = True
            message = "%s Waiting for up to %g minute(s), and trying again."
            log.warning(message, problem.cause, time_limit / 60)
        backoff = min(0.1 * 2.0 ** min(self.failures, 16), MAX_BACKOFF_SECONDS)
        return max(backoff * random.uniform(0.5, 1), wait)

    def _time_limit(self, problem: Exception, *, has_retry_after: bool) -> float:
        if isinstance(problem, CredentialsError):
            return CREDENTIALS_SECONDS if self.is_known and self.may_refresh_credentials() else 0
        if not (self.is_known or has_retry_after):
            return FIRST_CONTACT_SECONDS
        return WEB_OUTAGE_SECONDS if self.web_path else OUTAGE_SECONDS

    def _server_works(self) -> bool:
        if not self.is_known:
            return False
        try:
            self.probe(self.service.known_path or self.web_path)
        except Exception:
            return False
        return True


def retry_after(error: Exception) -> float | None:
    """Return the seconds in a Retry-After header: 0 for a bare HTTP 429, or else None."""
    origin = error.__cause__ or error
    value = (getattr(origin, "headers", None) or {}).get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0.0 if getattr(origin, "status", None) == 429 else None


def is_interrupted() -> bool:
    """Return whether the main thread is handling Ctrl-C or a signal.

    Only that thread gets the exception, and it then waits for the others, which must stop too.
    """
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error is not None and not isinstance(error, Exception | GeneratorExit)


def pause(seconds: float) -> bool:
    """Sleep, and return True. Return False as soon as the program is interrupted."""
    until = time.monotonic() + seconds
    while not is_interrupted():
        if (left := until - time.monotonic()) <= 0:
            return True
        time.sleep(min(left, POLL_SECONDS))
    return False
