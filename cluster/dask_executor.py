"""Runs tasks on a Dask cluster, and notices when that cluster stops working."""

import contextlib
import math
import pickle
import queue
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from distributed import Client, Future, KilledWorker
from distributed.protocol.pickle import dumps
from threadpoolctl import ThreadpoolController

from findling.cluster.executor import Executor, Leg, Partitioned, StepTick, Tick, WorkerDiedError
from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 100_000
BACKLOG = 16
"""Tasks submitted beyond two for each thread. The scheduler queues them, and so an adaptive
cluster sees a reason to grow. They are few, so that a round of any size fits in its memory."""
MAX_PARTITIONS = 64
"""Each partition fetches from every other, so transfers grow with the square of their number."""
ITERATIONS_AHEAD = 3
"""Submitted early, so that no worker waits for the client."""
ANSWER_SECONDS = 60
MIN_BYTES = 1e9
"""The memory assumed for a worker thread that has no limit."""


class WorkerSlot(NamedTuple):
    """One thread of a worker: the worker's address, and the thread's share of its bytes."""

    worker: str | None
    memory: float


def _lost_scheduler() -> FindlingError:
    return FindlingError(
        "The connection to the Dask scheduler was lost.",
        "Finished work is kept. Start the scheduler again, then run `findling resume`.",
    )


def describe_workers(client: Client) -> dict[str, dict[str, Any]]:
    """Return the scheduler's view of each worker, by address."""
    if client.scheduler is None:
        raise _lost_scheduler()
    try:
        identity = client.sync(
            client.scheduler.identity, n_workers=-1, callback_timeout=ANSWER_SECONDS
        )
    except (OSError, RuntimeError):
        raise _lost_scheduler() from None
    return dict(identity["workers"])


def _worker_slots(client: Client) -> list[WorkerSlot]:
    """One for each thread. At least 1, so that a task is waiting when a worker comes."""
    return [
        WorkerSlot(address, (worker["memory_limit"] or 0) / worker["nthreads"] or MIN_BYTES)
        for address, worker in sorted(describe_workers(client).items())
        if not worker["status"].startswith("clos")  # one that is being retired takes no task
        for _ in range(worker["nthreads"])
    ] or [WorkerSlot(None, MIN_BYTES)]


def _explain_stall(client: Client, running: Iterable[Future[Any]], seconds: float) -> FindlingError:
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


@lru_cache(1)
def _thread_pools(_modules: int) -> ThreadpoolController:
    """Cached by the number of modules: the search takes milliseconds, and imports add pools."""
    return ThreadpoolController()


def _call(check: Callable[[], None], function: Any, *arguments: Any) -> Any:
    """Call a function, which may come pickled: the scheduler then never has to load it."""
    check()
    function = pickle.loads(function) if isinstance(function, bytes) else function
    # Dask supplies the parallelism, and sums must round alike everywhere.
    _thread_pools(len(sys.modules)).limit(limits=1)
    return function(*arguments)


def _call_on(check: Callable[[], None], function: Any, item: bytes) -> Any:
    return _call(check, function, pickle.loads(item))


def _call_method(method: str, given: tuple[Any, ...], partition: object, *parts: Any) -> Any:
    return getattr(partition, method)(*given, *parts)


def _new_key(name: str) -> str:
    """Dask groups and labels tasks by the words before the hash."""
    return f"{name}-{uuid.uuid4().hex}"


class DaskExecutor(Executor):
    """`check` runs on a worker before each task, so that one that joins late is checked too."""

    def __init__(self, client: Client, check: Callable[[], None], stall_seconds: float) -> None:
        self._client = client
        self._check = check
        self._stall_seconds = stall_seconds
        self._seen: tuple[list[WorkerSlot], float] = ([], -math.inf)
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._resident: tuple[object, list[Future[Any]]] = (None, [])

    @property
    def _slots(self) -> list[WorkerSlot]:
        """A briefly cached view of the workers, which may join and leave at any time."""
        if self._client.status != "running":
            raise _lost_scheduler()
        if time.monotonic() - self._seen[1] > 0.4 + 0.01 * len(self._seen[0]):
            self._seen = (_worker_slots(self._client), time.monotonic())
        return self._seen[0]

    def map(
        self, name: str, function: Callable[[T], R], items: Iterable[T], tick: Tick, backlog: bool
    ) -> Iterator[tuple[T, R | Exception]]:
        self._drop_resident()
        shared, waiting = self._share(name, function), iter(items)
        running: dict[Future[Any], T] = {}

        def fill() -> None:
            tick()
            limit = 2 * len(self._slots) + BACKLOG if backlog else len(self._slots)
            # In one call, since Dask queues only a group of tasks that it knows to be large.
            if batch := list(islice(waiting, max(limit - len(running), 0))):
                futures = self._client.map(
                    partial(_call_on, self._check),
                    [shared] * len(batch),
                    [dumps(item) for item in batch],
                    key=[_new_key(name) for _ in batch],
                    pure=False,
                )
                running.update(zip(map(self._watch, futures), batch, strict=True))

        try:
            fill()
            while running:
                future = self._next_finished(running, fill)
                item = running.pop(future)
                yield item, self._outcome(future)
                fill()
        finally:
            for future in running:
                future.release()

    def iterate(self, name: str, loop: Partitioned, leg: Leg, tick: StepTick) -> list[Any]:
        """Each partition is pinned to a worker, so this fails if one of those workers leaves."""
        limit, done = min(loop.blocks, MAX_PARTITIONS), 0
        slots = self._slots[:limit]
        placed = list(zip(slots, self._partitions(name, loop, slots), strict=True))

        def on_all(method: str, parts: list[Future[Any]], *given: Any) -> list[Future[Any]]:
            call = dumps(partial(_call_method, method, given))
            return [self._submit(f"{name}-{method}", at, call, own, *parts) for at, own in placed]

        def watch() -> None:
            tick(done)
            if {slot for slot in slots if slot.worker} - {*self._slots}:
                raise WorkerDiedError(
                    "Workers kept dying or leaving before a checkpoint was reached.",
                    "If they ran out of memory, give them more or lower run.resident_share; "
                    "then resume.",
                )

        parts: list[Future[Any]] = []
        ahead: deque[Future[Any]] = deque()
        try:
            if loop.blocks == 1:  # nothing to share out, so spare the scheduler's delay per step
                parts = [self._submit(name, at, dumps(leg.run), own) for at, own in placed]
                return [self._result(parts[0], watch)]
            parts, deadline = on_all("begin", [], leg.checkpoint), math.inf
            while True:
                # Stopping early is also how a worker that has joined gets a partition.
                is_same = self._slots[:limit] == slots
                may_continue = not done or (is_same and time.monotonic() < deadline)
                while may_continue and len(ahead) < min(ITERATIONS_AHEAD, leg.iterations - done):
                    parts = on_all("step", parts)
                    ahead.append(parts[0])
                if not ahead:
                    break
                if self._next_finished([self._watch(ahead[0])], watch).status == "error":
                    break  # `end` will raise the same error
                ahead.popleft()
                done, deadline = done + 1, min(deadline, time.monotonic() + leg.seconds)
                watch()
            parts = on_all("end", parts)
            return [self._result(end, watch) for end in parts]
        except Exception:
            self._drop_resident()
            raise
        finally:
            for future in (*parts, *ahead):
                future.release()

    def _drop_resident(self) -> None:
        """Release the loaded partitions. Dask would repeat a failed load's error to every retry."""
        self._resident = (None, [])

    def _partitions(
        self, name: str, loop: Partitioned, slots: list[WorkerSlot]
    ) -> list[Future[Any]]:
        if self._resident[0] != (loop, slots):
            self._drop_resident()
            load = self._share(name, loop.partition)
            partitions = [
                self._submit(f"{name}-load", slot, load, number, len(slots), slot.memory)
                for number, slot in enumerate(slots)
            ]
            self._resident = ((loop, slots), partitions)
        return self._resident[1]

    def _share(self, name: str, function: Callable[..., Any]) -> bytes | Future[Any]:
        """Return a small function pickled, and a large one as a future, to send it only once."""
        pickled: bytes = dumps(function)
        if len(pickled) < INLINE_BYTES:
            return pickled
        return self._submit(f"{name}-inputs", None, pickle.loads, pickled)

    def _submit(self, name: str, at: WorkerSlot | None, *call: Any) -> Future[Any]:
        """`call` is a function and its arguments, any of which may be a future."""
        if self._client.status != "running":
            raise _lost_scheduler()
        task, worker = partial(_call, self._check), at.worker if at else None
        return self._client.submit(task, *call, key=_new_key(name), workers=worker)

    def _watch(self, future: Future[Any]) -> Future[Any]:
        future.add_done_callback(self._finished.put)
        return future

    def _next_finished(self, running: Iterable[Future[Any]], tick: Tick) -> Future[Any]:
        deadline = time.monotonic() + self._stall_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if (future := self._finished.get(timeout=0.5)) in running:
                    return future
            tick()
        raise _explain_stall(self._client, running, self._stall_seconds)

    def _result(self, future: Future[Any], tick: Tick) -> Any:
        self._next_finished([self._watch(future)], tick)
        while future.status == "lost":  # with its worker, before it could be fetched
            tick()
            time.sleep(0.1)
        outcome = self._outcome(future)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _outcome(self, future: Future[Any]) -> Any:
        try:
            return future.result(timeout=self._stall_seconds)
        except KilledWorker as error:
            return WorkerDiedError(
                f"The worker died each of the {error.allowed_failures + 1} times it ran this unit.",
                "It most likely ran out of memory: give workers more, or use fewer, and resume.",
            )
        except CancelledError as error:
            if "scheduler" in str(error) or self._client.status != "running":
                raise _lost_scheduler() from None
            cause = f"A task was cancelled: {error}"
            raise FindlingError(cause, "Run `findling resume`.") from None
        except Exception as error:
            if future.status != "error":  # not the task's error: its result could not be fetched
                raise _lost_scheduler() from error
            return error
