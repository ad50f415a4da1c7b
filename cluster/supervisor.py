"""Runs a findling command beside a scheduler that may start late or be replaced.

    python -m findling.cluster.supervisor RESTARTS COMMAND...

Waits for DASK_SCHEDULER_ADDRESS to answer, runs the command, and runs it again when it fails,
which resumes the store. Kubernetes and the Dask operator cannot do this for a bare pod: they
restart it never or for ever, whatever its exit status.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from urllib.parse import urlsplit

from findling.storage_schemas.errors import FindlingError, UsageError

logger = logging.getLogger(__name__)

_FAILED = FindlingError.exit_status
_BAD_INPUT = UsageError.exit_status


@dataclass
class Supervisor:
    command: Sequence[str]
    restarts: int
    scheduler: str
    patience: float = 1800.0  # seconds; the scheduler may need a new node and the image
    first_pause: float = 10.0  # doubles, so that a few restarts outlast an outage of storage
    longest_pause: float = 300.0
    _stopping: bool = field(default=False, init=False)
    _child: subprocess.Popen[bytes] | None = field(default=None, init=False)

    def run(self) -> int:
        """Return the command's last exit status, or 1 if it was killed or never ran."""
        pause = self.first_pause
        for restarts_left in range(self.restarts, -1, -1):
            if not self._wait_for_scheduler():
                break
            self._child = subprocess.Popen(self.command)
            if self._stopping:  # the signal came while the command was starting
                self._child.terminate()
            status = self._child.wait()
            # A restart cannot fix bad input, unless the cause was a scheduler that went away.
            if status == 0 or (status == _BAD_INPUT and self._connection_error() is None):
                return status
            if self._stopping or not restarts_left:
                break
            logger.warning(
                "The run ended with status %d. Resuming in %.0f s; restarts left: %d.",
                status,
                pause,
                restarts_left - 1,
            )
            self._sleep(pause)
            pause = min(2 * pause, self.longest_pause)
        return _FAILED

    def stop(self, number: int, _frame: FrameType | None = None) -> None:
        """Forward a signal, so that the run releases its store, and do not restart the run."""
        self._stopping = True
        if self._child:
            self._child.send_signal(number)

    def _wait_for_scheduler(self) -> bool:
        deadline = time.monotonic() + self.patience
        logger.info("Waiting for the scheduler at %s.", self.scheduler)
        while not self._stopping and (error := self._connection_error()):
            if time.monotonic() >= deadline:
                logger.error(
                    "The scheduler at %s did not answer within %.0f s (%s). "
                    "Check why it does not start, then submit again.",
                    self.scheduler,
                    self.patience,
                    error,
                )
                return False
            self._sleep(1)
        return not self._stopping

    def _connection_error(self) -> OSError | None:
        """Return the error from connecting to the scheduler, or None if that works."""
        address = urlsplit(self.scheduler if "://" in self.scheduler else f"//{self.scheduler}")
        try:
            socket.create_connection((address.hostname, address.port or 8786), 5).close()
        except OSError as error:
            return error
        return None

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._stopping and time.monotonic() < deadline:
            time.sleep(0.1)


def main(arguments: Sequence[str]) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    scheduler = os.environ.get("DASK_SCHEDULER_ADDRESS")
    if len(arguments) < 2 or not arguments[0].isdecimal() or not scheduler:
        logger.error("Give the arguments RESTARTS COMMAND..., and set DASK_SCHEDULER_ADDRESS.")
        return _BAD_INPUT
    supervisor = Supervisor(arguments[1:], int(arguments[0]), scheduler)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, supervisor.stop)
    return supervisor.run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
