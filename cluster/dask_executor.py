"""Runs tasks on a Dask cluster, and notices when that cluster stops working."""

import contextlib
import math
import queue
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker
from distributed.protocol.pickle import dumps
from threadpoolctl import ThreadpoolController

from findling.cluster.executor import (
    Partition,
    Partitioned,
    Tick,
    WorkerDiedError,
    iterate_in_place,
)
from findling.cluster.health import Workers, WorkerSlot, diagnose_stall, lost_scheduler
from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 200_000
RESTART_SECONDS = 90
MAX_PARTITIONS = 64
"""Each partition fetches from every other, so transfers grow with the square of their number."""
ITERATIONS_AHEAD = 3
"""Submitted early, so that no worker waits for the client."""


@lru_cache(1)
def _thread_pools(_modules: int) -> ThreadpoolController:
    """Cached by the number of modules: the search takes milliseconds, and imports add pools."""
    return ThreadpoolController()


def _call(check: Callable[[], None], tail: tuple[Any, ...], function: Any, *head: Any) -> Any:
    check()
    # Dask supplies the parallelism, and sums must round alike everywhere.
    _thread_pools(len(sys.modules)).limit(limits=1)
    return function(*head, *tail)


def _itself(value: T) -> T:
    return value


def _call_method(method: str, partition: Partition, *arguments: Any) -> Any:
    return getattr(partition, method)(*arguments)


class DaskExecutor:
    """`check` runs on a worker before each task, so that one that joins late is checked too.

    If the cluster `is_local` and loses all its workers, the run fails instead of waiting for more.
    """

    def __init__(
        self, client: Client, check: Callable[[], None], stall_seconds: float, *, is_local: bool
    ) -> None:
        self._client = client
        self._check = check
        self._stall_seconds = stall_seconds
        self._workers = Workers(client)
        self._is_local = is_local
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._resident: tuple[object, list[Future[Any]]] = (None, [])

    def map(
        self, function: Callable[[T], R], items: Iterable[T], tick: Tick
    ) -> Iterator[tuple[T, R | Exception]]:
        self._drop_resident()
        shared = self._share(function)
        waiting = iter(items)
        running: dict[Future[Any], T] = {}

        def fill() -> None:
            # One task per thread: a kill loses no more, and a death points at one task.
            tick()
            for item in islice(waiting, max(len(self._workers.slots) - len(running), 0)):
                running[self._watch(self._submit(shared, tail=(item,)))] = item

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

    def iterate(
        self,
        loop: Partitioned,
        checkpoint: Any,
        iterations: int,
        seconds: float,
        tick: Callable[[int], None],
    ) -> list[Any]:
        """Each partition is pinned to a worker, so this fails if one of those workers leaves."""
        limit, done = min(loop.blocks, MAX_PARTITIONS), 0
        slots = self._workers.slots[:limit]
        placed = list(zip(self._partitions(loop, slots), slots, strict=True))

        def on_all(
            method: str, *parts: Future[Any], tail: tuple[Any, ...] = ()
        ) -> list[Future[Any]]:
            submit = partial(self._submit, partial(_call_method, method), tail=tail)
            return [submit(partition, *parts, at=slot) for partition, slot in placed]

        def watch() -> None:
            tick(done)
            if {slot for slot in slots if slot.worker} - {*self._workers.slots}:
                raise WorkerDiedError(
                    "Workers kept dying or leaving before a checkpoint was reached.",
                    "If they ran out of memory, give them more or lower run.resident_share; "
                    "then resume.",
                )

        parts: list[Future[Any]] = []
        ahead: deque[Future[Any]] = deque()
        try:
            if loop.blocks == 1:  # nothing to share out, so spare the scheduler's delay per step
                whole, tail = partial(iterate_in_place), (checkpoint, iterations, seconds)
                parts = [self._submit(whole, placed[0][0], tail=tail, at=slots[0])]
                return [self._result(parts[0], watch)]
            parts, deadline = on_all("begin", tail=(checkpoint,)), math.inf
            while True:
                # Stopping early is also how a worker that has joined gets a partition.
                is_same = self._workers.slots[:limit] == slots
                may_continue = not done or (is_same and time.monotonic() < deadline)
                while may_continue and len(ahead) < min(ITERATIONS_AHEAD, iterations - done):
                    parts = on_all("step", *parts)
                    ahead.append(parts[0])
                if not ahead:
                    break
                if self._next_finished([self._watch(ahead[0])], watch).status == "error":
                    break  # `end` will raise the same error
                ahead.popleft()
                done, deadline = done + 1, min(deadline, time.monotonic() + seconds)
                watch()
            parts = on_all("end", *parts)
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

    def _partitions(self, loop: Partitioned, slots: list[WorkerSlot]) -> list[Future[Any]]:
        if self._resident[0] != (loop, slots):
            self._drop_resident()
            load = self._share(loop.partition)
            partitions = [
                self._submit(load, tail=(number, len(slots), slot.memory), at=slot)
                for number, slot in enumerate(slots)
            ]
            self._resident = ((loop, slots), partitions)
        return self._resident[1]

    def _share(self, function: Callable[..., Any]) -> Any:
        """Return a large function as a future, to send it only once, and a small one as is."""
        opaque = partial(function)  # or Dask would search the function's fields for futures
        if len(dumps(opaque)) < INLINE_BYTES:
            return opaque
        return self._submit(partial(_itself, opaque))

    def _submit(
        self, function: Any, *head: Any, tail: tuple[Any, ...] = (), at: WorkerSlot | None = None
    ) -> Future[Any]:
        """Call `function` on the results of the futures in `head`, then the values in `tail`."""
        if self._client.status != "running":
            raise lost_scheduler()
        task = partial(_call, self._check, tail)
        key, worker = f"findling-{uuid.uuid4().hex}", at.worker if at else None
        return self._client.submit(task, function, *head, key=key, workers=worker)

    def _watch(self, future: Future[Any]) -> Future[Any]:
        future.add_done_callback(self._finished.put)
        return future

    def _next_finished(self, running: Iterable[Future[Any]], tick: Tick) -> Future[Any]:
        deadline = time.monotonic() + self._stall_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if (future := self._finished.get(timeout=0.5)) in running:
                    return future
            if self._client.status != "running":
                raise lost_scheduler()
            if self._is_local and self._workers.seconds_without_any > RESTART_SECONDS:
                raise FindlingError(
                    "The local workers have died, and were not restarted.", "Run `findling resume`."
                )
            tick()
        raise diagnose_stall(self._client, list(running), self._stall_seconds)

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
                raise lost_scheduler() from None
            raise FindlingError(
                f"A task was cancelled: {error}", "Run `findling resume`."
            ) from None
        except Exception as error:
            if future.status != "error":  # not the task's error: its result could not be fetched
                raise lost_scheduler() from error
            return error
