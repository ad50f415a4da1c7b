"""The interface between the runner and whatever runs its tasks, and its plainest form."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import psutil
from threadpoolctl import threadpool_limits

from findling.storage_schemas.errors import FindlingError

T = TypeVar("T")
R = TypeVar("R")

Tick = Callable[[], None]
"""Called about once a second while tasks run. It may raise, to stop them."""
StepTick = Callable[[int], None]
"""The same for a loop. It is told how many steps are done."""


class WorkerDiedError(FindlingError):
    """A task was running on a worker each time that worker died."""


class Partition(Protocol):
    """One worker's share of a loop. `step` and `end` get every partition's last part."""

    def begin(self, checkpoint: Any) -> Any: ...

    def step(self, *parts: Any) -> Any: ...

    def end(self, *parts: Any) -> Any: ...


class Partitioned(Protocol):
    @property
    def blocks(self) -> int:
        """The largest number of partitions that the loop can be split into."""

    def partition(self, number: int, count: int, memory: float) -> Partition:
        """Load partition `number` of `count`, on a worker with `memory` bytes."""


class Leg(NamedTuple):
    """A loop from one checkpoint to the next: up to `iterations` steps, for about `seconds`."""

    checkpoint: Any
    iterations: int
    seconds: float

    def run(self, whole: Partition, tick: StepTick = lambda _: None) -> Any:
        part, deadline = whole.begin(self.checkpoint), time.monotonic() + self.seconds
        for done in range(1, self.iterations + 1):
            part = whole.step(part)
            tick(done)
            if time.monotonic() > deadline:
                break
        return whole.end(part)


class Executor:
    """Runs tasks one by one in this process. `DaskExecutor` runs them on a cluster, by `name`."""

    def map(
        self, name: str, function: Callable[[T], R], items: Iterable[T], tick: Tick, backlog: bool
    ) -> Iterator[tuple[T, R | Exception]]:
        """Yield each item with its result or its error, in any order.

        Without a `backlog` no task waits on a worker, so a death points at those that were running.
        """
        for item in items:
            tick()
            outcome: R | Exception
            try:
                with threadpool_limits(1):  # as on a worker, so that sums round the same way
                    outcome = function(item)
            except Exception as error:
                outcome = error
            yield item, outcome

    def iterate(self, name: str, loop: Partitioned, leg: Leg, tick: StepTick) -> list[Any]:
        """Return each partition's `end`. Parts pass between workers, and never to the client."""
        with threadpool_limits(1):
            return [leg.run(loop.partition(0, 1, psutil.virtual_memory().available), tick)]
