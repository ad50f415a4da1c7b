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
from typing import Any, TypeVar, cast

from distributed import Client, Future, KilledWorker
from distributed.protocol.pickle import dumps
from threadpoolctl import ThreadpoolController

from findling.cluster.executor import (
    Lane,
    Loop,
    State,
    Team,
    Tick,
    WorkerDiedError,
    lockstep_in_place,
    repeat_in_place,
)
from findling.cluster.health import Workers, WorkerSlot, diagnose_stall, lost_scheduler
from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 200_000
RESTART_SECONDS = 90
RESIDENT_SHARE = 0.4
"""Of the workers' memory, what a loop's blocks may take before they are streamed instead."""
MAX_LANES = 64
"""Every lane fetches from every other, so a round's transfers grow with their square."""
ROUNDS_AHEAD = 3
"""Submitted early, so that no worker waits for the client."""


@lru_cache(1)
def _thread_pools(_modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import can add one."""
    return ThreadpoolController()


def _call(check: Callable[[], None], tail: tuple[Any, ...], function: Any, *head: Any) -> Any:
    check()
    # Dask supplies the parallelism, and sums must round alike everywhere.
    _thread_pools(len(sys.modules)).limit(limits=1)
    return function(*head, *tail)


def _itself(value: T) -> T:
    return value


def _load_and_apply(loop: Loop[State], state: State, index: int) -> Any:
    return loop.apply(loop.load(index), state)


def _combine(loop: Loop[State], state: State, *partials: Any) -> State:
    return loop.combine(state, partials)


def _ask(method: str, lane: Lane, *arguments: Any) -> Any:
    return getattr(lane, method)(*arguments)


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
        self._drop_resident()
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
            return cast("R", self._result(last, tick))
        except Exception:
            self._drop_resident()
            raise
        finally:
            self._cancel([last])

    def lockstep(
        self, team: Team, checkpoint: Any, rounds: int, seconds: float, tick: Callable[[int], None]
    ) -> list[Any]:
        """Lanes are tied to their workers, so this gives up if one of those goes."""
        most_lanes, done = min(team.blocks, MAX_LANES), 0
        seats = self._workers.seats[:most_lanes]
        lanes = list(zip(self._lanes(team, seats), seats, strict=True))

        def ask(method: str, *parts: Future[Any], tail: tuple[Any, ...] = ()) -> list[Future[Any]]:
            call = partial(_ask, method)
            return [self._submit(call, lane, *parts, tail=tail, at=seat) for lane, seat in lanes]

        def watch() -> None:
            tick(done)
            if {seat for seat in seats if seat.worker} - {*self._workers.seats}:
                raise WorkerDiedError(
                    "Workers kept dying or leaving before a checkpoint was reached.",
                    "If they ran out of memory, give them more or lower run.resident_share; "
                    "then resume.",
                )

        parts: list[Future[Any]] = []
        ahead: deque[Future[Any]] = deque()
        try:
            if team.blocks == 1:  # nothing to share out, so spare the scheduler's delay per round
                whole, tail = partial(lockstep_in_place), (checkpoint, rounds, seconds)
                parts = [self._submit(whole, lanes[0][0], tail=tail, at=seats[0])]
                return [self._result(parts[0], watch)]
            parts, deadline = ask("begin", tail=(checkpoint,)), math.inf
            while True:
                # Stopping early is also how a worker that has joined gets a lane.
                is_same = self._workers.seats[:most_lanes] == seats
                goes_on = not done or (is_same and time.monotonic() < deadline)
                while goes_on and len(ahead) < ROUNDS_AHEAD and done + len(ahead) < rounds:
                    parts = ask("step", *parts)
                    ahead.append(parts[0])
                if not ahead:
                    break
                if self._next_finished([self._watch(ahead[0])], watch).status == "error":
                    break  # the ends fail alike
                ahead.popleft()
                done, deadline = done + 1, min(deadline, time.monotonic() + seconds)
                watch()
            parts = ask("end", *parts)
            return [self._result(end, watch) for end in parts]
        except Exception:
            self._drop_resident()
            raise
        finally:
            self._cancel([*parts, *ahead])

    def _drop_resident(self) -> None:
        """Also after an error: a load that failed would fail every later attempt at once."""
        self._resident = (None, [])

    def _lanes(self, team: Team, seats: list[WorkerSlot]) -> list[Future[Any]]:
        if self._resident[0] != (team, seats):
            self._drop_resident()
            load = self._share(team.lane)
            lanes = [
                self._submit(load, tail=(number, len(seats), seat.memory), at=seat)
                for number, seat in enumerate(seats)
            ]
            self._resident = ((team, seats), lanes)
        return self._resident[1]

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
            if self._stays_whole and self._workers.seconds_without_any > RESTART_SECONDS:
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

    def _cancel(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.release()
