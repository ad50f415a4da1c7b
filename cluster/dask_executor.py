"""Runs tasks on a Dask cluster, and notices when that cluster stops working."""

import contextlib
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker
from distributed.protocol.pickle import dumps
from threadpoolctl import threadpool_limits

from findling.cluster.executor import Loop, State, Tick, WorkerDiedError, repeat_in_place
from findling.cluster.health import Workers, diagnose_stall, lost_scheduler
from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 200_000
RESTART_SECONDS = 90
RESIDENT_SHARE = 0.4
"""Of the workers' memory, what a loop's blocks may take before they are streamed instead."""


def _call(check: Callable[[], None], tail: tuple[Any, ...], function: Any, *head: Any) -> Any:
    check()
    threadpool_limits(1)  # Dask supplies the parallelism, and sums must round alike everywhere
    return function(*head, *tail)


def _itself(value: T) -> T:
    return value


def _load_and_apply(loop: Loop[State], state: State, index: int) -> Any:
    return loop.apply(loop.load(index), state)


def _combine(loop: Loop[State], state: State, *partials: Any) -> State:
    return loop.combine(state, partials)


class DaskExecutor:
    """`check` runs on a worker before each task, so that a late joiner is checked too.

    A cluster that `stays_whole` is not waited for when it has lost all its workers.
    """

    def __init__(
        self, client: Client, check: Callable[[], None], stall_seconds: float, *, stays_whole: bool
    ) -> None:
        self._client = client
        self._check = check
        self._stall_seconds = stall_seconds
        self._workers = Workers(client)
        self._stays_whole = stays_whole
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._resident: tuple[object, list[Future[Any]]] = (None, [])

    def map(
        self, function: Callable[[T], R], items: Iterable[T], tick: Tick
    ) -> Iterator[tuple[T, R | Exception]]:
        self._resident = (None, [])
        shared = self._share(function)
        waiting = iter(items)
        running: dict[Future[Any], T] = {}

        def fill() -> None:
            # One task per thread: a kill loses no more, and a death points at one task.
            tick()
            for item in islice(waiting, max(self._workers.threads - len(running), 0)):
                running[self._watch(self._submit(shared, tail=(item,)))] = item

        try:
            fill()
            while running:
                future = self._next_finished(running, fill)
                item = running.pop(future)
                yield item, self._outcome(future)
                fill()
        finally:
            self._cancel(running)

    def repeat(
        self,
        loop: Loop[State],
        rounds: int,
        begin: Callable[[], State],
        end: Callable[[State], R],
        tick: Tick,
    ) -> R:
        if loop.blocks == 1:  # nothing to share out, so spare the scheduler's delay per round
            last = self._submit(partial(repeat_in_place, loop, rounds, begin, end))
        else:
            last = self._submit(
                partial(end), self._chain(loop, rounds, self._submit(partial(begin)))
            )
        try:
            outcome: R | Exception = self._outcome(self._next_finished({self._watch(last)}, tick))
        finally:
            self._cancel([last])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _chain(self, loop: Loop[State], rounds: int, state: Future[Any]) -> Future[Any]:
        """Submit whole rounds ahead, so that states pass from worker to worker."""
        if loop.block_bytes > RESIDENT_SHARE * self._workers.memory:
            stream = self._share(partial(_load_and_apply, loop))
            applications = [partial(self._submit, stream, tail=(i,)) for i in range(loop.blocks)]
        else:
            if self._resident[0] is not loop:
                # Loaded by tasks, not scattered, so that Dask reloads what a dead worker held.
                load = self._share(loop.load)
                self._resident = (loop, [self._submit(load, tail=(i,)) for i in range(loop.blocks)])
            apply = self._share(loop.apply)
            applications = [partial(self._submit, apply, block) for block in self._resident[1]]
        combine = self._share(partial(_combine, loop))
        for _ in range(rounds):
            state = self._submit(combine, state, *[submit(state) for submit in applications])
        return state

    def _share(self, function: Callable[..., Any]) -> Any:
        """Send a large function once. A small one goes with each task, and ties it to no worker."""
        opaque = partial(function)  # or Dask would search the function's fields for futures
        if len(dumps(opaque)) < INLINE_BYTES:
            return opaque
        return self._submit(partial(_itself, opaque))

    def _submit(self, function: Any, *head: Any, tail: tuple[Any, ...] = ()) -> Future[Any]:
        """Call `function` on the results of the futures in `head`, then the values in `tail`."""
        if self._client.status != "running":
            raise lost_scheduler()
        task = partial(_call, self._check, tail)
        return self._client.submit(task, function, *head, key=f"findling-{uuid.uuid4().hex}")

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
            if self._stays_whole and self._workers.seconds_without_any > RESTART_SECONDS:
                raise FindlingError(
                    "The local workers have died, and were not restarted.", "Run `findling resume`."
                )
            tick()
        raise diagnose_stall(self._client, list(running), self._stall_seconds)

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

    def _cancel(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.release()
