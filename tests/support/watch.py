"""Time and memory of this process and all that it starts, lap by lap."""

import contextlib
import threading
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Lap:
    seconds: float
    cpu_seconds: float
    client_gb: float
    largest_worker_gb: float
    all_processes_gb: float


class Watch(contextlib.AbstractContextManager):
    """Samples resident memory twenty times a second. Shared pages count in each process."""

    def __init__(self):
        self._family, self._spent = [psutil.Process()], {}
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._peaks, self._started, self._spent_before = (0, 0, 0), time.monotonic(), 0
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self.lap()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()

    def lap(self):
        """Return the figures since the last lap."""
        self._sample(thorough=True)
        with self._lock:
            now, spent = time.monotonic(), sum(self._spent.values())
            times = (round(now - self._started, 2), round(spent - self._spent_before, 2))
            lap = Lap(*times, *(round(peak / 1e9, 3) for peak in self._peaks))
            self._peaks, self._started, self._spent_before = (0, 0, 0), now, spent
        return lap

    def _watch(self):
        samples = 0
        while not self._ended.wait(0.05):
            samples += 1
            self._sample(thorough=samples % 40 == 0)

    def _sample(self, *, thorough):
        with self._lock:
            if thorough:
                self._family[1:] = self._family[0].children(recursive=True)
            held = []
            for member in self._family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    held.append(member.memory_info().rss)
                    if thorough:
                        self._spent[member.pid] = sum(member.cpu_times()[:2])
            now = (held[0], max(held[1:], default=0), sum(held))
            self._peaks = tuple(map(max, self._peaks, now))
