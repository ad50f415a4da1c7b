"""A lease (a lock that expires unless renewed) that gives a store one writer at a time.

Leases are numbered files, and the highest number is in force. Taking over means creating the next
number, which only one contender can do. A holder that sees a higher number has lost the lease.
"""

import contextlib
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
from pydantic import BaseModel, ValidationError

from findling.storage_schemas import errors
from findling.storage_schemas.io.files import Files

LEASE_PREFIX = "findling-lease-"
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0

log = logging.getLogger("findling")


class LeaseLostError(errors.FindlingError):
    """Another run may now be writing, so this one must not write again."""


class ReadOnlyStoreError(errors.ReadOnlyError, errors.UsageError):
    """The store was read-only from the start, so it is the argument that is wrong."""


def _process_space() -> str:
    """Identify this machine's PID namespace. A host name is not enough: containers share it."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _seconds_after_boot(process: psutil.Process) -> float:
    return float(process.create_time() - psutil.boot_time())  # unmoved by a change of the clock


class Holder(BaseModel):
    token: str
    command: str
    host: str
    process_space: str
    pid: int
    started: float
    renewed: float

    @property
    def is_run(self) -> bool:
        return self.command not in ("verify", "clean")

    def is_local(self) -> bool:
        return self.process_space == _process_space()

    def is_alive(self) -> bool:
        if time.time() - self.renewed > EXPIRY_SECONDS:
            return False
        if not self.is_local():
            return True
        try:
            process = psutil.Process(self.pid)
            same_process = abs(_seconds_after_boot(process) - self.started) < 2
            return same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def __str__(self) -> str:
        return f"`findling {self.command}` (process {self.pid} on {self.host})"


def _lease_file(number: int) -> str:
    return f"{LEASE_PREFIX}{number}.json"


def _numbers(files: Files) -> list[int]:
    matches = (re.fullmatch(rf"{LEASE_PREFIX}(\d+)\.json", name) for name in files.names())
    return sorted(int(match[1]) for match in matches if match)


def _newest(files: Files) -> tuple[int, Holder | None]:
    number = max(_numbers(files), default=0)
    for _ in range(3 if number else 0):
        try:
            return number, Holder.model_validate_json(files.read(_lease_file(number)) or b"")
        except ValidationError:
            time.sleep(0.1)  # on a disk, a new lease is empty for an instant
    return number, None


def live_holder(files: Files) -> Holder | None:
    holder = _newest(files)[1]
    return holder if holder and holder.is_alive() else None


def _in_use(files: Files, holder: Holder) -> errors.FindlingError:
    return errors.FindlingError(
        f"{files.url} is in use by {holder}.", "Wait for that to end, or stop it."
    )


def refuse_if_held(files: Files) -> None:
    """Refuse at once if a process on this host holds the store. `hold` makes the full check."""
    if (holder := live_holder(files)) and holder.is_local():
        raise _in_use(files, holder)


def remove_dead(files: Files) -> None:
    """Delete the lease files of dead holders. A holder that was only suspended then stops."""
    newest, holder = _newest(files)
    for number in [] if holder and holder.is_alive() else _numbers(files):
        if number <= newest:
            files.remove(_lease_file(number))


@dataclass
class Lease:
    files: Files
    number: int
    holder: Holder
    lost: str = ""
    _renewing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def key(self) -> str:
        return _lease_file(self.number)

    def _age(self) -> float:
        return time.time() - self.holder.renewed

    def _reread(self) -> None:
        number, holder = _newest(self.files)
        if holder is None or holder.token != self.holder.token:
            self.lost = f"it now belongs to {holder}" if holder else "its file was deleted"
        else:
            self.number = max(self.number, number)

    def renew(self) -> None:
        with self._renewing:
            if not self.lost:
                self._reread()
            if self.lost:
                return
            renewed = self.holder.model_copy(update={"renewed": time.time()})
            data = renewed.model_dump_json().encode()
            if self._age() < EXPIRY_SECONDS - 2 * RENEW_SECONDS:
                self.files.write(self.key, data)
            else:  # another may be taking it over now, and only one of us can
                self.files.create(_lease_file(self.number + 1), data)
                self._reread()
            self.holder = renewed

    def check(self) -> None:
        """Raise unless it is still safe to write."""
        while not self.lost and self._age() > EXPIRY_SECONDS / 2:
            self.renew()  # this process was suspended, or storage was away
        self.confirm()

    def confirm(self) -> None:
        """Like `check`, but without renewing the lease."""
        if not self.lost and self._age() > EXPIRY_SECONDS / 2:
            self._reread()
        if self.lost:
            raise LeaseLostError(
                f"This run lost its lease on {self.files.url}: {self.lost}.",
                "It has stopped writing. See `findling status`, and resume if nothing else runs.",
            )

    def keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS) and not self.lost:
            with contextlib.suppress(errors.FindlingError, OSError):  # `check` acts if this goes on
                self.renew()

    def release(self) -> None:
        with self._renewing:
            numbers = _numbers(self.files)
            self.confirm()
            for number in numbers:
                if number <= self.number:
                    self.files.remove(_lease_file(number))
            self.lost = "it was released"


def _acquire(files: Files, command: str) -> Lease:
    token = uuid.uuid4().hex
    watched: Holder | None = None
    while True:
        number, holder = _newest(files)
        if holder and holder.token == token:
            return Lease(files, number, holder)
        if holder and holder.is_alive():
            if holder.is_local() or (watched and watched != holder):
                raise _in_use(files, holder)
            # Elsewhere, a live holder renews within seconds and a dead one expires.
            if not watched:
                log.info("Waiting to see whether %s is still alive.", holder)
            watched = holder
            time.sleep(RENEW_SECONDS / 5)
            continue
        ours = Holder(
            token=token,
            command=command,
            host=socket.gethostname(),
            process_space=_process_space(),
            pid=os.getpid(),
            started=_seconds_after_boot(psutil.Process()),
            renewed=time.time(),
        )
        # The next iteration decides: a retried request can report a conflict with itself.
        created = files.create(_lease_file(number + 1), ours.model_dump_json().encode())
        if not created and max(_numbers(files), default=0) == number:
            raise errors.StorageError(f"Cannot create a file in {files.url}.", "Check the path.")


@contextlib.contextmanager
def hold(files: Files, command: str) -> Iterator[Lease]:
    """Hold the store's lease, or refuse with the name of its live holder.

    A ReadOnlyError or a DiskFullError on entry means that the store has no live holder.
    """
    try:
        lease = _acquire(files, command)
    except (errors.UnreachableError, errors.DiskFullError):
        raise
    except errors.StorageError as error:
        cause = f"The store cannot be written. {error.cause}"
        raise ReadOnlyStoreError(cause, error.remedy) from None
    except OSError as error:
        raise errors.UsageError(
            f"The store cannot be written: {error}.", "Check the path."
        ) from None
    released = threading.Event()
    threading.Thread(target=lease.keep_renewing, args=(released,), daemon=True).start()
    # A write that has waited out an outage must not land in what is now another run's store.
    with files.guarded(lease.confirm):
        try:
            yield lease
        finally:
            released.set()
            with contextlib.suppress(errors.FindlingError):  # a lease that is left behind expires
                lease.release()
