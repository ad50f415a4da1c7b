"""Tracks a cluster's workers, and explains why it has stalled."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed import Client, Future

from findling.storage_schemas.errors import FindlingError

ANSWER_SECONDS = 60
MIN_BYTES = 1e9
"""The memory assumed for a worker thread that has no limit."""


class WorkerSlot(NamedTuple):
    """One thread of a worker: the worker's address, and the thread's share of its bytes."""

    worker: str | None
    memory: float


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


def worker_slots(client: Client) -> list[WorkerSlot]:
    """One for each thread. At least 1, so that a task is waiting when a worker comes."""
    return [
        WorkerSlot(address, (worker["memory_limit"] or 0) / worker["nthreads"] or MIN_BYTES)
        for address, worker in sorted(describe_workers(client).items())
        if not worker["status"].startswith("clos")  # one that is being retired takes no task
        for _ in range(worker["nthreads"])
    ] or [WorkerSlot(None, MIN_BYTES)]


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
