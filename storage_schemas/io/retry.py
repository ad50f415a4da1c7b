"""Decides how long a failed request is worth trying again, and does the waiting."""

import contextlib
import email.utils
import logging
import math
import random
import sys
import threading
import time
from dataclasses import dataclass, field

OUTAGE_SECONDS = 600.0
WEB_OUTAGE_SECONDS = 300.0
FIRST_CONTACT_SECONDS = 6.0
"""A service that has never worked may be a typo, or a host that is gone for good."""
CREDENTIALS_SECONDS = 60.0
"""How long after its credentials lapse their file may be refreshed."""
LONGEST_PAUSE_SECONDS = 5.0
FORGET_SECONDS = 120.0
POLL_SECONDS = 0.2

log = logging.getLogger("findling")


@dataclass
class Service:
    """What this process knows of a server. Requests share it, so an outage is waited for once."""

    has_worked: bool = False
    known_path: str = ""
    """A file that it has served."""
    _down_since: float = math.inf
    _failed_at: float = -math.inf
    _is_announced: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def answered(self) -> None:
        with self._lock:
            self._down_since, self._is_announced = math.inf, False

    def failed(self) -> float:
        """Note a failure, and return for how many seconds every request has failed."""
        now = time.monotonic()
        with self._lock:
            if now - self._failed_at > FORGET_SECONDS:
                self._down_since, self._is_announced = now, False
            self._down_since, self._failed_at = min(self._down_since, now), now
            return now - self._down_since

    def announce(self, cause: str, patience: float) -> None:
        with self._lock:
            if self._is_announced or is_interrupted():
                return
            self._is_announced = True
        log.warning("%s Waiting for up to %g minute(s), and trying again.", cause, patience / 60)


def backoff(failures: int) -> float:
    return min(0.1 * 2.0 ** min(failures, 16), LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)


def asked_pause(error: Exception) -> float | None:
    """Return the seconds for which a web server has asked us to stay away, if it has."""
    origin = error.__cause__ or error
    value = (getattr(origin, "headers", None) or {}).get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0.0 if getattr(origin, "status", None) == 429 else None


def is_interrupted() -> bool:
    """Return whether the main thread is tidying up after Ctrl-C or a signal.

    Only that thread gets the exception, and it then waits for the others, which must see it too.
    """
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error is not None and not isinstance(error, Exception | GeneratorExit)


def pause(seconds: float) -> bool:
    """Sleep, and return whether the program still wants the answer."""
    until = time.monotonic() + seconds
    while not is_interrupted():
        if (left := until - time.monotonic()) <= 0:
            return True
        time.sleep(min(left, POLL_SECONDS))
    return False
