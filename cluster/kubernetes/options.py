"""The options of a Kubernetes job, and their validation.

The API server accepts a DaskJob whose pods are invalid, and only the operator's log then says
so. Hence everything that ends up in a pod is checked here.
"""

import hashlib
import re
from dataclasses import dataclass
from decimal import Decimal

from findling.storage_schemas.errors import UsageError

MAX_NAME_LENGTH = 53  # the operator adds "-scheduler" to name a Service, which allows 63
PROCESS_BYTES = 1_500_000_000  # for one worker process of the default method
NANNY_BYTES = 200_000_000  # the process that watches and restarts a pod's workers

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass(frozen=True)
class JobOptions:
    """A job's image, size and mounts. Memory is written as in Kubernetes: `4Gi`, `1800M`."""

    image: str
    name: str | None = None  # default: derived from the store's URL
    namespace: str | None = None  # default: that of the current kubeconfig context
    workers: int = 2  # pods
    worker_cpus: int = 1  # per pod; each CPU runs one single-threaded process
    worker_memory: str | None = None  # per pod; default: 2Gi for each CPU
    scheduler_cpus: int = 1
    scheduler_memory: str = "2Gi"
    runner_cpus: int = 1
    runner_memory: str = "4Gi"
    restarts: int = 5  # how often the runner resumes a failed run before the job fails
    service_account: str | None = None
    secret: str | None = None  # its keys become the environment of workers and runner
    image_pull_secret: str | None = None
    volume_claim: str | None = None  # mounted at /data in workers and runner

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]*", self.image, re.ASCII) or "//" in self.image:
            raise UsageError(
                f"{self.image!r} is not the name of a container image.",
                "Write it like registry.example.com/findling:0.1.0.",
            )
        _check_name("job name", self.name, rf"(?=[a-z]){_LABEL}", MAX_NAME_LENGTH)
        _check_name("namespace", self.namespace, _LABEL, 63)
        _check_name("service account", self.service_account, _SUBDOMAIN, 253)
        _check_name("Secret", self.secret, _SUBDOMAIN, 253)
        _check_name("image pull Secret", self.image_pull_secret, _SUBDOMAIN, 253)
        _check_name("volume claim", self.volume_claim, _SUBDOMAIN, 253)
        _check_count("workers", self.workers, 1)
        _check_count("worker CPUs", self.worker_cpus, 1)
        _check_count("scheduler CPUs", self.scheduler_cpus, 1)
        _check_count("runner CPUs", self.runner_cpus, 1)
        _check_count("restarts", self.restarts, 0)
        _parse_memory("scheduler memory", self.scheduler_memory)
        _parse_memory("runner memory", self.runner_memory)
        if self.process_bytes < PROCESS_BYTES:
            needed = (self.worker_cpus * PROCESS_BYTES + NANNY_BYTES) // 10**6
            raise UsageError(
                f"A worker memory of {self.worker_memory} is too little for "
                f"{self.worker_cpus} CPU(s), each of which runs its own process.",
                f"Give at least {needed}M, or fewer CPUs.",
            )

    @property
    def worker_pod_memory(self) -> str:
        return f"{2 * self.worker_cpus}Gi" if self.worker_memory is None else self.worker_memory

    @property
    def process_bytes(self) -> int:
        """The memory limit per process, so that Dask restarts one before the pod is killed."""
        pod_bytes = _parse_memory("worker memory", self.worker_pod_memory)
        return (pod_bytes - NANNY_BYTES) // self.worker_cpus


def default_job_name(store: str) -> str:
    """Name a job after its store, so that submitting to that store again finds it."""
    store = store.rstrip("/")
    digest = hashlib.sha256(store.encode(errors="backslashreplace")).hexdigest()[:8]
    stem = store.rpartition("/")[2].lower().removesuffix(".zarr")
    readable = "-".join(["findling", *re.findall(r"[a-z0-9]+", stem)])
    return f"{readable[: MAX_NAME_LENGTH - len(digest) - 1].rstrip('-')}-{digest}"


def _check_name(what: str, name: str | None, pattern: str, limit: int) -> None:
    if name is not None and (len(name) > limit or not re.fullmatch(pattern, name)):
        raise UsageError(
            f"{name!r} is not a valid {what}.",
            f"Use at most {limit} lower-case letters, digits and inner hyphens, "
            "starting with a letter.",
        )


def _check_count(what: str, count: int, minimum: int) -> None:
    if type(count) is not int or count < minimum:
        raise UsageError(
            f"{count!r} is not a valid number of {what}.",
            f"Give a whole number, {minimum} or more.",
        )


def _parse_memory(what: str, quantity: str) -> int:
    """Return bytes. Bare numbers and `m` (thousandths of a byte) are refused as likely slips."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([MGT]i?)", str(quantity))
    if not match or not Decimal(match[1]):
        raise UsageError(
            f"{quantity!r} is not a valid {what}.",
            "Write a positive number and a Kubernetes unit, such as 4Gi or 1800M.",
        )
    return int(Decimal(match[1]) * _UNITS[match[2]])
