"""Dask's scheduler and worker without their HTTP servers, and a local worker's process.

Those servers ask for no credentials, serve logs and metrics, and start even when the dashboard is
off. Dask has no setting that prevents it.
"""

import asyncio
import os
from pathlib import Path

import dask.config
from distributed import Scheduler, Security, Worker

LOOPBACK = "127.0.0.1"
CREDENTIALS_FILE = "credentials.pem"
LOCAL_CONFIG = {
    # A task that waits at the scheduler can go to whichever worker is free first.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
}


class SchedulerWithoutHttp(Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Open no port."""


class WorkerWithoutHttp(Worker):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Open no port."""


def local_security(folder: Path) -> Security:
    roles = ("scheduler", "worker", "client")
    files = ["tls_ca_file", *(f"tls_{role}_{part}" for role in roles for part in ("cert", "key"))]
    return Security(require_encryption=True, **dict.fromkeys(files, str(folder / CREDENTIALS_FILE)))


def work(scheduler: str, folder: Path, memory: int) -> None:
    async def serve() -> None:
        worker = await WorkerWithoutHttp(
            scheduler,
            nthreads=1,
            host=LOOPBACK,
            security=local_security(folder),
            local_directory=str(folder),
            memory_limit=memory,
            death_timeout=30,
        )
        await worker.finished()
        os._exit(0)  # the scheduler has gone, and a task that is stuck must not keep us here

    dask.config.set(LOCAL_CONFIG)
    asyncio.run(serve())
