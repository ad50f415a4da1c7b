"""The process that starts a run's local workers, and replaces one that dies or outgrows its memory.

Dask's own nannies have each worker import everything anew, once the scheduler is up. This one
imports it all while the client is still preparing, and on Linux then forks the workers, which
start at once and share that memory. It runs no thread and opens no connection, so forking is safe.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from findling.cluster.worker_environment import WORKER_ENVIRONMENT

POLL_SECONDS = 0.05

# Ctrl-C is for the client, which then stops the workers.
_OWN_GROUP: dict[str, Any] = {"process_group": 0}
if sys.platform == "win32":
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


@dataclass(frozen=True)
class Nanny:
    """The client's side."""

    process: subprocess.Popen[bytes]
    folder: Path
    """Only its owner can open it."""

    def send(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # `has_failed` tells of that
            self.process.stdin.write(pickle.dumps(message))

    @property
    def has_failed(self) -> bool:
        """Whether it has ended, or any worker has."""
        return self.process.poll() is not None or (self.folder / "ended").exists()

    @property
    def peak_bytes(self) -> int:
        """The largest resident set size that any one worker has had."""
        return max(map(int, (self.folder / "peaks").read_text().split()))

    def stop(self) -> None:
        """Kill it and the workers at once: their results are all stored, and one may be stuck."""
        workers: list[psutil.Process] = []
        if self.process.poll() is None:
            workers = psutil.Process(self.process.pid).children()
        self.process.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


@contextlib.contextmanager
def start_nanny(warm_up: Callable[[], object] | None = None) -> Iterator[Nanny]:
    """`warm_up` imports what the tasks will need. No worker starts until `local_client` asks."""
    with (
        tempfile.TemporaryDirectory(prefix="findling-") as folder,
        Path(folder, "log").open("ab") as log,
    ):
        # A command of its own, since multiprocessing would run the caller's script again.
        command = [sys.executable, "-P", "-m", __name__, folder, str(os.getpid())]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        variables = os.environ | WORKER_ENVIRONMENT
        with subprocess.Popen(command, 0, env=variables, **streams, **_OWN_GROUP) as process:
            nanny = Nanny(process, Path(folder))
            try:
                nanny.send(warm_up)
                yield nanny
            finally:
                nanny.stop()


def _main(folder: Path, client: psutil.Process) -> None:
    gc.disable()  # collecting while the libraries load would take a quarter of their time
    from findling.cluster.servers import work

    if warm_up := pickle.load(sys.stdin.buffer):
        warm_up()
    gc.freeze()
    gc.enable()
    scheduler, count, limit = pickle.load(sys.stdin.buffer)
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    peak = 0
    while client.is_running() and client.status() != psutil.STATUS_ZOMBIE:
        workers = multiprocessing.active_children()
        if peak and len(workers) < count:
            with contextlib.suppress(OSError):  # a full disk must not end the nanny
                (folder / "ended").touch()
        for _ in range(count - len(workers)):
            context.Process(target=work, args=(scheduler, folder, limit)).start()
        for worker in multiprocessing.active_children():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                resident = psutil.Process(worker.pid).memory_info().rss
                if resident > 0.95 * limit:
                    worker.kill()
                if resident > peak:
                    peak = resident
                    with (folder / "peaks").open("a") as peaks:
                        print(peak, file=peaks)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), psutil.Process(int(sys.argv[2])))
    finally:
        for orphan in multiprocessing.active_children():  # the client was killed
            orphan.kill()
