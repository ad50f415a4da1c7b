"""A cluster on this machine's loopback, that starts and stops with a run."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dask.config
import psutil
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from findling.cluster.health import describe_workers
from findling.cluster.worker_environment import WORKER_ENVIRONMENT
from findling.storage_schemas.errors import FindlingError

LOOPBACK = "127.0.0.1"
START_SECONDS = 120


def fitting_workers(worker_bytes: float) -> int:
    """Return how many workers this machine, or this container, has cores and memory for."""
    return max(1, min(int(CPU_COUNT), int(0.8 * MEMORY_LIMIT / worker_bytes)))


def _own_peak() -> int:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_memory(client: Client) -> int:
    """Return the most bytes that any one worker has held."""
    return int(max(client.run(_own_peak).values()))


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
        cluster = LocalCluster(
            n_workers=0,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",  # Dask's default is every interface
            silence_logs=logging.CRITICAL,
        )
        stack.enter_context(cluster)
        nannies = _start_workers(cluster.scheduler_address, workers, scratch)
        stack.callback(_stop, nannies)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + START_SECONDS
        while not describe_workers(client):
            if nannies.poll() is not None or time.monotonic() > deadline:
                last_words = (scratch / "log").read_text(errors="replace").strip()[-1000:]
                raise FindlingError(f"The local workers did not start:\n{last_words}")
            time.sleep(0.05)
        yield client


def _start_workers(scheduler: str, workers: int, scratch: Path) -> subprocess.Popen[bytes]:
    """Use Dask's command, not multiprocessing, which would run the caller's script again."""
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", scheduler]
    command += [f"--nworkers={workers}", "--nthreads=1", f"--host={LOOPBACK}", "--no-dashboard"]
    command += [f"--dashboard-address={LOOPBACK}:0", f"--local-directory={scratch}"]
    command += [f"--memory-limit={MEMORY_LIMIT // workers}", "--death-timeout=30"]
    with open(scratch / "log", "wb") as log:
        return subprocess.Popen(
            command,
            env=os.environ | WORKER_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,  # Ctrl-C is for the client, which then stops them
        )


def _stop(nannies: subprocess.Popen[bytes]) -> None:
    """Kill outright: workers hold nothing that is not stored, and one may be stuck."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(nannies.pid).children(recursive=True)
    nannies.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Python's resource tracker is left to tidy up after the others, and then exits.
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    nannies.wait()
