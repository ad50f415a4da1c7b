"""Connects to a cluster that someone else runs, and checks it before any work is sent."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from distributed import Client, Security

from findling.cluster.address import SchedulerAddress
from findling.cluster.dask_executor import describe_workers
from findling.storage_schemas.errors import UsageError

log = logging.getLogger("findling")

GREETING_SECONDS = 10


@contextlib.contextmanager
def remote_client(scheduler: SchedulerAddress, connect_seconds: float) -> Iterator[Client]:
    security = _security(scheduler)
    _check_handshake(scheduler, security, connect_seconds)
    try:
        client = Client(
            scheduler.url, security=security, timeout=connect_seconds, set_as_default=False
        )
    except (OSError, RuntimeError, ImportError) as error:
        raise UsageError(
            f"Cannot connect to the Dask scheduler at {scheduler.url}: {error}",
            "Check that it runs the same version of Dask, and accepts these certificates.",
        ) from None
    try:
        yield client
    finally:
        with contextlib.suppress(OSError):  # the scheduler may be gone
            client.close(timeout=5)


def _security(scheduler: SchedulerAddress) -> Security:
    """Certificates come from the options, or else from Dask's own configuration."""
    if not scheduler.is_tls:
        return Security()
    names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
    given = {name: path for name, path in zip(names, scheduler.tls_files, strict=True) if path}
    security = Security(require_encryption=True, **given)
    remedy = "Give --tls-ca-file, --tls-cert and --tls-key."
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise UsageError(f"Cannot load the TLS certificates: {error}.", remedy) from None
    if context is None:
        raise UsageError(f"{scheduler.url} needs TLS certificates.", remedy)
    return security


def _check_handshake(scheduler: SchedulerAddress, security: Security, timeout: float) -> None:
    """Wait for the scheduler's first byte. Dask itself hangs if only one side uses TLS."""
    parts = urlsplit(scheduler.url)
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection((parts.hostname, parts.port or 8786), timeout)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"No Dask scheduler answers at {scheduler.url}: {error}.",
                    "Check --scheduler and DASK_SCHEDULER_ADDRESS.",
                ) from None
            time.sleep(0.5)
    connection.settimeout(GREETING_SECONDS)
    problem = "it said nothing"
    with contextlib.ExitStack() as stack:
        stack.enter_context(connection)
        try:
            if scheduler.is_tls:
                context = security.get_connection_args("client")["ssl_context"]
                connection = stack.enter_context(context.wrap_socket(connection))
            if connection.recv(1):
                return
        except ssl.SSLError as error:
            problem = f"TLS failed with {error.reason}"
        except OSError:
            pass
    raise UsageError(
        f"{scheduler.url} did not greet us as a Dask scheduler does: {problem}.",
        "Check the certificates, or use tcp:// if it has no TLS."
        if scheduler.is_tls
        else "If it uses TLS, give a tls:// address and certificates.",
    )


def check_cluster(client: Client, check: Callable[[], None], thread_bytes: float) -> None:
    """Refuse a cluster that could not do the work. Workers that join later check themselves."""

    def has_findling() -> bool:  # pickled by value, since findling may be missing there
        import importlib.util

        return importlib.util.find_spec("findling") is not None

    async def check_in_a_thread() -> None:
        # The check may wait for storage, and a worker whose event loop waits is taken for dead.
        await asyncio.to_thread(check)

    install = "Install the same findling on the scheduler and on every worker."
    if not client.run_on_scheduler(has_findling):
        raise UsageError("The scheduler does not have findling.", install)
    workers = describe_workers(client)
    if not workers:
        log.info("The cluster has no workers yet; waiting for the first.")
    for address, worker in workers.items():
        if 0 < (worker["memory_limit"] or 0) < thread_bytes * worker["nthreads"]:
            raise UsageError(
                f"Worker {address} has {worker['memory_limit'] / 1e9:.2g} GB of memory for "
                f"{worker['nthreads']} thread(s), and each needs {thread_bytes / 1e9:.2g} GB.",
                "Start workers with a higher --memory-limit or fewer --nthreads.",
            )
    for address, found in client.run(has_findling, on_error="ignore").items():
        if not found:
            raise UsageError(f"Worker {address} does not have findling.", install)
    for address, outcome in client.run(check_in_a_thread, on_error="return").items():
        if isinstance(outcome, UsageError):
            raise outcome
        if isinstance(outcome, Exception) and not isinstance(outcome, OSError):  # else it left
            raise UsageError(f"Worker {address} cannot run this findling: {outcome!r}.", install)
