"""Measures the peak memory of a local cluster's workers by polling their processes."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
from distributed import Client

SAMPLE_SECONDS = 0.01


@dataclass
class Peak:
    bytes: int = 0
    """The largest resident set size of any one worker."""


@contextlib.contextmanager
def peak_memory(client: Client) -> Iterator[Peak]:
    peak, done = Peak(), threading.Event()

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            with contextlib.suppress(psutil.Error, OSError):  # a worker died; find its successor
                workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
                while workers and not done.wait(SAMPLE_SECONDS):
                    peak.bytes = max(peak.bytes, *(each.memory_info().rss for each in workers))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
