"""Gives a run its executor, and starts or joins a cluster only once there is work for it."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from findling.cluster.address import SchedulerAddress
from findling.cluster.executor import Executor
from findling.cluster.nanny import Nanny, start_nanny
from findling.storage_schemas.errors import UsageError

if TYPE_CHECKING:
    from distributed import Client
else:
    Client = object

__all__ = ["Client", "Placement", "Session"]

log = logging.getLogger("findling")


@dataclass(frozen=True)
class Placement:
    """Where to run: on a given client or scheduler, or else on this machine."""

    workers: int | None = None
    """The size of a local cluster. None fits it to the machine; 0 runs tasks in this process."""
    scheduler: SchedulerAddress | None = None
    client: Client | None = None
    is_own: bool = False
    """Whether `client` is a local cluster of findling's own, which needs no checking."""
    nanny: Nanny | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"There cannot be {self.workers} workers.", "Give 1 or more.")
        if self.workers is not None and self.is_remote:
            raise UsageError(
                "--workers sizes a local cluster, but an existing one was given.",
                "Drop one of them.",
            )

    @property
    def is_remote(self) -> bool:
        return self.scheduler is not None or (self.client is not None and not self.is_own)

    @property
    def is_parallel(self) -> bool:
        return self.workers not in (0, 1)

    @contextlib.contextmanager
    def warming_up(self, imports: Callable[[], object]) -> Iterator["Placement"]:
        """Have local workers' libraries load meanwhile, in case a single run will need them."""
        if self.workers == 0 or self.scheduler or self.client:
            yield self
            return
        with start_nanny(imports) as nanny:
            yield replace(self, nanny=nanny)


def _nothing_to_check() -> None:
    """Local workers share the client's code, files and credentials."""


@dataclass
class Session(contextlib.AbstractContextManager["Session"]):
    placement: Placement
    worker_bytes: float
    """Memory to allow for each worker thread."""
    max_workers: int
    """More local workers than this would have nothing to do, or no room on the GPU."""
    stall_seconds: float
    connect_seconds: float
    check: Callable[[], None] = _nothing_to_check
    """Run on each worker of an existing cluster; raises if it cannot do the work."""
    _open: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @cached_property
    def client(self) -> Client:
        if self.placement.client is not None:
            return self.placement.client
        if self.placement.scheduler is not None:
            from findling.cluster.remote import remote_client

            connection = remote_client(self.placement.scheduler, self.connect_seconds)
            return self._open.enter_context(connection)
        from findling.cluster.local import fitting_workers, local_client

        fitting = min(fitting_workers(self.worker_bytes), self.max_workers)
        workers = self.placement.workers or fitting
        log.info("Starting %d local worker(s).", workers)
        return self._open.enter_context(local_client(workers, self.placement.nanny))

    @cached_property
    def executor(self) -> Executor:
        if self.placement.workers == 0:
            return Executor()
        from findling.cluster.dask_executor import DaskExecutor
        from findling.cluster.remote import check_cluster

        client = self.client
        with contextlib.suppress(KeyError):  # a scheduler with no HTTP server
            if link := client.dashboard_link:
                log.info("Dashboard: %s", link)
        if self.placement.is_remote:
            # The allowance has room for large photographs; ordinary ones need about half.
            check_cluster(client, self.check, self.worker_bytes * 0.6)
        return DaskExecutor(client, self.check, self.stall_seconds)
