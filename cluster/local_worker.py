"""The process of one local worker. Its arguments are the scheduler, a folder and its bytes."""

import asyncio
import gc
import os
import sys

from findling.cluster.worker_environment import LOCAL_CONFIG, LOOPBACK


async def _work(scheduler: str, folder: str, memory: str) -> None:
    gc.disable()  # collecting while the libraries load would take a quarter of their time
    import dask.config

    from findling.cluster.servers import WorkerWithoutHttp

    gc.freeze()
    gc.enable()
    dask.config.set(LOCAL_CONFIG)
    worker = await WorkerWithoutHttp(
        scheduler,
        nthreads=1,
        host=LOOPBACK,
        local_directory=folder,
        memory_limit=int(memory),
        death_timeout=30,
    )
    await worker.finished()
    os._exit(0)  # the scheduler has gone, and a task that is stuck must not keep us here


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
