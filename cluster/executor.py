"""The interface between the runner and whatever runs its tasks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import psutil
from threadpoolctl import threadpool_limits

from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")
State = TypeVar("State")

Tick = Callable[[], None]
"""Called about once a second while tasks run. It may raise, to stop them."""


class WorkerDiedError(FindlingError):
    """A task was running on a worker each time that worker died."""


class Loop(Protocol[State]):
    """One round is `apply` on every block, then `combine`."""

    @property
    def blocks(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    def load(self, index: int) -> Any: ...

    def apply(self, block: Any, state: State) -> Any: ...

    def combine(self, state: State, partials: Sequence[Any]) -> State: ...


class Lane(Protocol):
    """One worker's share of some work. Each round, every lane makes a part from all the last."""

    def begin(self, checkpoint: Any) -> Any: ...

    def step(self, *parts: Any) -> Any: ...

    def end(self, *parts: Any) -> Any: ...


class Team(Protocol):
    @property
    def blocks(self) -> int:
        """The most lanes that it can be cut into."""

    def lane(self, number: int, lanes: int, memory: float) -> Lane:
        """Load a lane, on a worker with that many bytes."""


class Executor(Protocol):
    def map(
        self, function: Callable[[T], R], items: Iterable[T], tick: Tick
    ) -> Iterator[tuple[T, R | Exception]]:
        """Yield each item with its result or its error, in any order."""

    def repeat(
        self,
        loop: Loop[State],
        rounds: int,
        begin: Callable[[], State],
        end: Callable[[State], R],
        tick: Tick,
    ) -> R:
        """Run some rounds of a loop. States never come to the client; only `end`'s result does."""

    def lockstep(
        self, team: Team, checkpoint: Any, rounds: int, seconds: float, tick: Callable[[int], None]
    ) -> list[Any]:
        """Run up to `rounds` rounds, for about `seconds`, and return each lane's `end`.

        `tick` is told how many are done. Parts never come to the client.
        """


def lockstep_in_place(
    lane: Lane,
    checkpoint: Any,
    rounds: int,
    seconds: float,
    tick: Callable[[int], None] | None = None,
) -> Any:
    part, deadline = lane.begin(checkpoint), time.monotonic() + seconds
    for done in range(1, rounds + 1):
        part = lane.step(part)
        if tick:
            tick(done)
        if time.monotonic() > deadline:
            break
    return lane.end(part)


def repeat_in_place(
    loop: Loop[State], rounds: int, begin: Callable[[], State], end: Callable[[State], R]
) -> R:
    state = begin()
    blocks = [loop.load(index) for index in range(loop.blocks)]
    for _ in range(rounds):
        state = loop.combine(state, [loop.apply(block, state) for block in blocks])
    return end(state)


class InlineExecutor:
    """Runs tasks one by one in this process, for debugging and tests."""

    def map(
        self, function: Callable[[T], R], items: Iterable[T], tick: Tick
    ) -> Iterator[tuple[T, R | Exception]]:
        for item in items:
            tick()
            outcome: R | Exception
            try:
                with threadpool_limits(1):  # as on a worker, so that sums round the same way
                    outcome = function(item)
            except Exception as error:
                outcome = error
            yield item, outcome

    def repeat(
        self,
        loop: Loop[State],
        rounds: int,
        begin: Callable[[], State],
        end: Callable[[State], R],
        tick: Tick,
    ) -> R:
        tick()
        with threadpool_limits(1):
            return repeat_in_place(loop, rounds, begin, end)

    def lockstep(
        self, team: Team, checkpoint: Any, rounds: int, seconds: float, tick: Callable[[int], None]
    ) -> list[Any]:
        with threadpool_limits(1):
            lane = team.lane(0, 1, psutil.virtual_memory().available)
            return [lockstep_in_place(lane, checkpoint, rounds, seconds, tick)]
