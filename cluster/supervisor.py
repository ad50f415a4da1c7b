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
from urllib.parse import urlsplit

from findling.storage_schemas.errors import FindlingError, UsageError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 1800  # the scheduler may need a new node and the image
FIRST_PAUSE, LONGEST_PAUSE = 10, 300  # it doubles, to outlast an outage of storage


def supervise(command: Sequence[str], restarts: int, scheduler: str) -> int:
    """Return 0 or 2 if the command does, or else 1."""
    for attempt in range(restarts + 1):
        if attempt:
            pause = min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE)
            message = "The run failed. Restart %d of %d follows in %d s."
            log.warning(message, attempt, restarts, pause)
            time.sleep(pause)
        log.info("Waiting for the scheduler at %s.", scheduler)
        if not _answers(scheduler, PATIENCE_SECONDS):
            log.error("The scheduler did not answer. Check why it does not start, and try again.")
            break
        with subprocess.Popen(command) as run:
            try:
                status = run.wait()
            finally:
                run.terminate()  # if we were told to stop, the run releases its store
        # A restart cannot fix bad input, unless the cause was a scheduler that went away.
        if status == 0 or (status == UsageError.exit_status and _answers(scheduler, 0)):
            return status
    return FindlingError.exit_status


def _answers(scheduler: str, seconds: float) -> bool:
    address = urlsplit(scheduler if "://" in scheduler else f"//{scheduler}")
    deadline = time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((address.hostname, address.port or 8786), 5):
                return True
        except OSError:
            if time.monotonic() >= deadline:
                return False
        time.sleep(1)


def main(arguments: Sequence[str]) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    scheduler = os.environ.get("DASK_SCHEDULER_ADDRESS")
    if len(arguments) < 2 or not arguments[0].isdecimal() or not scheduler:
        log.error("Give the arguments RESTARTS COMMAND..., and set DASK_SCHEDULER_ADDRESS.")
        return UsageError.exit_status
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(FindlingError.exit_status))
    return supervise(arguments[1:], int(arguments[0]), scheduler)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
