"""Starts and stops a local Dask cluster for one run, on the loopback interface.

Every user of the machine can reach loopback, and whoever joins a Dask cluster can run code on it.
So each port requires a TLS key that is made for the run, in a folder that only its owner can open.
"""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dask.config
import psutil
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from findling.cluster.credentials import tls_environment, write_credentials
from findling.cluster.servers import SchedulerWithoutHttp
from findling.cluster.worker_environment import LOCAL_CONFIG, LOOPBACK, WORKER_ENVIRONMENT
from findling.storage_schemas.errors import FindlingError, UsageError

START_SECONDS = 120
POLL_SECONDS = 0.05

# Ctrl-C is for the client, which then stops the workers.
_DETACHED: dict[str, Any] = {"stdin": subprocess.DEVNULL, "process_group": 0}
if sys.platform == "win32":
    _DETACHED |= {"process_group": None, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


def fitting_workers(worker_bytes: float) -> int:
    """Return how many workers this machine, or this container, has cores and memory for."""
    return max(1, min(int(CPU_COUNT), int(0.8 * MEMORY_LIMIT / worker_bytes)))


@contextlib.contextmanager
def local_client(workers: int, observe: Callable[[int], None] = lambda _: None) -> Iterator[Client]:
    """Run a scheduler in this process, and single-threaded workers beside it.

    `observe` is given each worker's resident bytes, many times a second.
    """
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="findling-")))
        stack.enter_context(dask.config.set(LOCAL_CONFIG))
        # `silence_logs` ends before the scheduler has finished writing to the workers we killed.
        dask_log = logging.getLogger("distributed")
        stack.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL)
        credentials, limit = scratch / "credentials.pem", MEMORY_LIMIT // workers
        write_credentials(credentials)
        cluster = stack.enter_context(_start_scheduler(str(credentials)))
        log, has_ended, is_closing = scratch / "log", threading.Event(), threading.Event()
        command = [sys.executable, "-P", "-m", "findling.cluster.local_worker"]
        command += [cluster.scheduler_address, str(scratch), str(limit)]
        variables = os.environ | WORKER_ENVIRONMENT | tls_environment(str(credentials))
        output = stack.enter_context(log.open("ab"))
        start = partial(psutil.Popen, command, env=variables, stdout=output, stderr=output)

        def keep_a_worker_running() -> None:
            """Do the work of Dask's nanny, whose own process would double the time to start."""
            while not is_closing.is_set():
                with contextlib.suppress(psutil.Error, OSError), start(**_DETACHED) as worker:
                    while not is_closing.wait(POLL_SECONDS) and worker.poll() is None:
                        observe(resident := worker.memory_info().rss)
                        if resident > 0.95 * limit:
                            break
                    worker.kill()  # at once: its results are all stored, and it may be stuck
                has_ended.set()
                is_closing.wait(POLL_SECONDS)

        pool = stack.enter_context(ThreadPoolExecutor(workers))
        stack.callback(is_closing.set)
        for _ in range(workers):
            pool.submit(keep_a_worker_running)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + START_SECONDS
        while not cluster.scheduler.workers:
            if has_ended.wait(0.01) or time.monotonic() > deadline:
                log_tail = log.read_text(errors="replace").strip()[-1000:]
                raise FindlingError(f"The local workers did not start:\n{log_tail}")
        yield client


def _wants_dashboard() -> bool:
    choice = os.environ.get("FINDLING_DASHBOARD") or "0"
    if choice not in ("0", "1"):
        raise UsageError(f"FINDLING_DASHBOARD is {choice!r}.", "Set it to 1 or 0.")
    if choice == "1" and not importlib.util.find_spec("bokeh"):
        raise UsageError(
            "FINDLING_DASHBOARD asks for the dashboard, which is not installed.",
            "Install findling[dashboard], or unset the variable.",
        )
    return choice == "1"


def _start_scheduler(credentials: str) -> SpecCluster:
    security = Security(
        require_encryption=True,
        tls_ca_file=credentials,
        tls_scheduler_cert=credentials,
        tls_scheduler_key=credentials,
        tls_client_cert=credentials,
        tls_client_key=credentials,
    )
    dashboard = _wants_dashboard()
    options = {
        "protocol": "tls",
        "host": LOOPBACK,
        "port": 0,
        "security": security,
        "dashboard": dashboard,
        "dashboard_address": f"{LOOPBACK}:0",  # Dask's default is every interface
    }
    scheduler = {"cls": Scheduler if dashboard else SchedulerWithoutHttp, "options": options}
    return SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)
