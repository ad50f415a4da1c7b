"""The interface between the runner and whatever runs its tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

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
