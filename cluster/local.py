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
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.config
import psutil
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from findling.cluster.credentials import tls_environment, write_credentials
from findling.cluster.health import describe_workers
from findling.cluster.servers import SchedulerWithoutHttp
from findling.cluster.worker_environment import WORKER_ENVIRONMENT, WORKER_OPTIONS
from findling.storage_schemas.errors import FindlingError, UsageError

LOOPBACK = "127.0.0.1"
START_SECONDS = 120

# Ctrl-C is for the client, which then stops the workers.
if sys.platform == "win32":
    _OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _OWN_GROUP: dict[str, Any] = {"process_group": 0}


def fitting_workers(worker_bytes: float) -> int:
    """Return how many workers this machine, or this container, has cores and memory for."""
    return max(1, min(int(CPU_COUNT), int(0.8 * MEMORY_LIMIT / worker_bytes)))


@contextlib.contextmanager
def local_client(workers: int) -> Iterator[Client]:
    """Run a scheduler in this process, and single-threaded workers beside it."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="findling-")))
        stack.enter_context(dask.config.set({"distributed.worker.profile.enabled": False}))
        # `silence_logs` ends before the scheduler has finished writing to the workers we killed.
        dask_log = logging.getLogger("distributed")
        stack.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL)
        credentials = scratch / "credentials.pem"
        write_credentials(credentials)
        cluster = stack.enter_context(_start_scheduler(str(credentials)))
        nannies = _start_workers(cluster.scheduler_address, workers, scratch, str(credentials))
        stack.callback(_stop, nannies)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + START_SECONDS
        while not describe_workers(client):
            if nannies.poll() is not None or time.monotonic() > deadline:
                log_tail = (scratch / "log").read_text(errors="replace").strip()[-1000:]
                raise FindlingError(f"The local workers did not start:\n{log_tail}")
            time.sleep(0.05)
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


def _start_workers(
    scheduler: str, workers: int, scratch: Path, credentials: str
) -> subprocess.Popen[bytes]:
    """Start workers with Dask's command. Multiprocessing would run the caller's script again."""
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", scheduler]
    command += [f"--nworkers={workers}", *WORKER_OPTIONS]
    command += [f"--host={LOOPBACK}", f"--local-directory={scratch}"]
    command += [f"--memory-limit={MEMORY_LIMIT // workers}", "--death-timeout=30"]
    with open(scratch / "log", "wb") as log:
        return subprocess.Popen(
            command,
            env=os.environ | WORKER_ENVIRONMENT | tls_environment(credentials),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            **_OWN_GROUP,
        )


def _stop(nannies: subprocess.Popen[bytes]) -> None:
    """Kill the workers at once: their results are all stored, and one may be stuck."""
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(nannies.pid).children(recursive=True)
    nannies.kill()
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Python's resource tracker is left to tidy up after the others, and then exits.
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    nannies.wait()
