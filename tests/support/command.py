"""The `findling` command and Dask's, as a user runs them."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.processes import background, free_ports, wait_for

FINDLING = [sys.executable, "-m", "findling.pipeline.cli"]
TESTS = str(Path(__file__).resolve().parents[1])


def _with_tests():
    """Return the environment in which a process can import `support`."""
    paths = filter(None, [TESTS, os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def findling_command(*words, **options):
    command = [*FINDLING, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@contextmanager
def dask_scheduler(folder, *options, protocol="tcp"):
    """Yield the address and the process of a scheduler on loopback."""
    (port,) = free_ports(1)
    log = folder / f"scheduler-{port}.log"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host=127.0.0.1"]
    command += [f"--port={port}", "--dashboard-address=127.0.0.1:0", *options]
    environment = _with_tests()
    with background(command, log, grace=0, env=environment) as process:
        wait_for(lambda: "Scheduler at" in log.read_text(), "a scheduler", process=process, log=log)
        yield f"{protocol}://127.0.0.1:{port}", process


@contextmanager
def dask_worker(folder, address, *options, **process_options):
    """Yield a worker's process, once the scheduler knows it."""
    log = folder / f"worker-{len(list(folder.glob('worker-*.log')))}.log"
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads=1"]
    command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
    command += ["--no-nanny", f"--local-directory={folder}", *options]
    process_options.setdefault("env", _with_tests())
    with background(command, log, grace=0, **process_options) as process:
        wait_for(lambda: "Registered to" in log.read_text(), "a worker", process=process, log=log)
        yield process


@contextmanager
def dask_cluster(folder, workers):
    """Yield the address, the scheduler's process and the workers'."""
    with ExitStack() as stack:
        address, scheduler = stack.enter_context(dask_scheduler(folder))
        started = [stack.enter_context(dask_worker(folder, address)) for _ in range(workers)]
        yield address, scheduler, started
