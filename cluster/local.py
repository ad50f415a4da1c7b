"""Starts and stops a local Dask cluster for one run, on the loopback interface.

Every user of the machine can reach loopback, and whoever joins a Dask cluster can run code on it.
So each port requires a TLS key that is made for the run, in a folder that only its owner can open.
"""

import contextlib
import importlib.util
import logging
import os
import time
from collections.abc import Iterator

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from findling.cluster import servers
from findling.cluster.credentials import write_credentials
from findling.cluster.nanny import Nanny, start_nanny
from findling.storage_schemas.errors import FindlingError, UsageError

START_SECONDS = 120


def fitting_workers(worker_bytes: float) -> int:
    """Return how many workers this machine, or this container, has cores and memory for."""
    return max(1, min(int(CPU_COUNT), int(0.8 * MEMORY_LIMIT / worker_bytes)))


@contextlib.contextmanager
def local_client(workers: int, nanny: Nanny | None = None) -> Iterator[Client]:
    """Run a scheduler in this process, and single-threaded workers beside it."""
    with contextlib.ExitStack() as stack:
        nanny = nanny or stack.enter_context(start_nanny())
        stack.enter_context(dask.config.set(servers.LOCAL_CONFIG))
        # `silence_logs` ends before the scheduler has finished writing to the workers we killed.
        dask_log = logging.getLogger("distributed")
        stack.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL)
        write_credentials(nanny.folder / servers.CREDENTIALS_FILE)
        cluster = stack.enter_context(_start_scheduler(servers.local_security(nanny.folder)))
        nanny.send((cluster.scheduler_address, workers, MEMORY_LIMIT // workers))
        stack.callback(nanny.stop)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + START_SECONDS
        while not cluster.scheduler.workers:
            if nanny.has_failed or time.monotonic() > deadline:
                log_tail = (nanny.folder / "log").read_text(errors="replace").strip()[-1000:]
                raise FindlingError(f"The local workers did not start:\n{log_tail}")
            time.sleep(0.01)
        yield client


def _start_scheduler(security: Security) -> SpecCluster:
    choice = os.environ.get("FINDLING_DASHBOARD") or "0"
    if choice not in ("0", "1"):
        raise UsageError(f"FINDLING_DASHBOARD is {choice!r}.", "Set it to 1 or 0.")
    if choice == "1" and not importlib.util.find_spec("bokeh"):
        raise UsageError(
            "FINDLING_DASHBOARD asks for the dashboard, which is not installed.",
            "Install findling[dashboard], or unset the variable.",
        )
    dashboard = choice == "1"
    options = {
        "protocol": "tls",
        "host": servers.LOOPBACK,
        "port": 0,
        "security": security,
        "dashboard": dashboard,
        "dashboard_address": f"{servers.LOOPBACK}:0",  # Dask's default is every interface
    }
    kind = Scheduler if dashboard else servers.SchedulerWithoutHttp
    scheduler = {"cls": kind, "options": options}
    return SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)
