"""What a cluster has, and why it may have stopped."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from distributed import Client, Future

from findling.storage_schemas.errors import FindlingError

ANSWER_SECONDS = 60


def lost_scheduler() -> FindlingError:
    return FindlingError(
        "The connection to the Dask scheduler was lost.",
        "Finished work is kept. Start the scheduler again, then run `findling resume`.",
    )


def describe_workers(client: Client) -> dict[str, dict[str, Any]]:
    """Return the scheduler's view of each worker, by address."""
    if client.scheduler is None:
        raise lost_scheduler()
    try:
        identity = client.sync(
            client.scheduler.identity, n_workers=-1, callback_timeout=ANSWER_SECONDS
        )
    except (OSError, RuntimeError):
        raise lost_scheduler() from None
    return dict(identity["workers"])


class Workers:
    """The size of a cluster whose workers come and go."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._seen: list[dict[str, Any]] = []
        self._seen_at = -math.inf
        self._any_at = time.monotonic()

    def _current(self) -> list[dict[str, Any]]:
        if time.monotonic() - self._seen_at > 0.4 + 0.01 * len(self._seen):
            self._seen = list(describe_workers(self._client).values())
            self._seen_at = time.monotonic()
        return self._seen

    @property
    def seconds_without_any(self) -> float:
        if self._current():
            self._any_at = time.monotonic()
        return time.monotonic() - self._any_at

    @property
    def threads(self) -> int:
        """At least 1, so that a task is waiting when the first worker comes."""
        return max(sum(worker["nthreads"] for worker in self._current()), 1)

    @property
    def memory(self) -> float:
        """In bytes. A worker with no limit counts for what findling asks of any worker."""
        return sum(w["memory_limit"] or w["nthreads"] * 1e9 for w in self._current())


def diagnose_stall(client: Client, running: Sequence[Future[Any]], seconds: float) -> FindlingError:
    waited = f"No unit finished in {seconds:g} seconds"
    workers = describe_workers(client)
    if not workers:
        return FindlingError(
            f"{waited}: the cluster has no workers.", "Start some, then run `findling resume`."
        )
    paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
    if paused:
        return FindlingError(
            f"{waited}: {len(paused)} of {len(workers)} workers are paused, short of memory.",
            "Restart them with more memory, then run `findling resume`.",
        )
    where = "none of findling's tasks could be seen running on them"
    with contextlib.suppress(OSError):
        keys = [future.key for future in running]
        assert client.scheduler is not None
        stacks = client.sync(client.scheduler.call_stack, keys=keys, callback_timeout=10)
        for address, tasks in stacks.items():
            for frames in tasks.values():
                where = f"{address} is at {' '.join(frames[-1].split())}"
    return FindlingError(
        f"{waited}. The cluster has {len(workers)} worker(s), and {where}.",
        "Check the storage and the workers' logs, then run `findling resume`. "
        "If units are simply that slow, raise run.stall_seconds.",
    )
