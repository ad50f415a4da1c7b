"""The options and variables with which findling starts Dask workers. Imports nothing."""

WORKER_OPTIONS = [
    "--nthreads=1",
    "--no-dashboard",
    "--worker-class=findling.cluster.servers.WorkerWithoutHttp",
]

ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}

WORKER_ENVIRONMENT = {
    **ONE_THREAD,
    # Most of a worker's memory is a model or a task's own, which cannot be spilled: a worker
    # that paused for it would never wake.
    "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__SPILL": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    # Dask has malloc return every freed array to the system; faulting it back in is slow.
    # The nanny keeps this variable. Its DASK_… spelling would be lower-cased, and do nothing.
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
}
