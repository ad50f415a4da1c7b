"""The options of a Kubernetes job, and their validation. `findling --help` imports this."""

import hashlib
import math
import re
from typing import Annotated, Any, TypedDict

from findling.cluster.flag import Flag
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location

DEFAULT_WORKERS = 2
MAX_NAME_LENGTH = 53  # the operator adds "-scheduler" to name a Service, which allows 63
NANNY_BYTES = 200_000_000  # the process that watches and restarts a pod's workers

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_REFERENCES = ("service_account", "secret", "image_pull_secret", "volume_claim")
_NAMES = {  # each one's pattern and greatest length
    "name": (rf"(?=[a-z]){_LABEL}", MAX_NAME_LENGTH),
    "namespace": (_LABEL, 63),
    **dict.fromkeys(_REFERENCES, (rf"{_LABEL}(\.{_LABEL})*", 253)),
}
_MIN_COUNTS = {"workers": 1, "gpus": 0, "restarts": 0}
_MIN_COUNTS |= {"worker_cpus": 1, "scheduler_cpus": 1, "runner_cpus": 1}
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class KubernetesOptions(TypedDict, total=False):
    """A job's size and mounts. Memory is written as in Kubernetes: `4Gi`, `1800M`."""

    name: Annotated[str | None, Flag("By default, made from STORE.")]
    namespace: Annotated[str | None, Flag("By default, the current context's.")]
    workers: Annotated[int | None, Flag("Worker pods; 2 by default. Resizes a live job.")]
    worker_cpus: Annotated[int, Flag("Per pod; each runs one process.", default=1)]
    worker_memory: Annotated[str | None, Flag("Per pod; by default, what the method needs.")]
    gpus: Annotated[int, Flag("NVIDIA GPUs for each worker pod.", default=0)]
    scheduler_cpus: Annotated[int, Flag(default=1)]
    scheduler_memory: Annotated[str, Flag(default="2Gi")]
    runner_cpus: Annotated[int, Flag(default=1)]
    runner_memory: Annotated[str, Flag(default="4Gi")]
    restarts: Annotated[int, Flag("How often a failed run resumes by itself.", default=5)]
    service_account: Annotated[str | None, Flag()]
    secret: Annotated[str | None, Flag("Its keys become the pods' environment.")]
    image_pull_secret: Annotated[str | None, Flag()]
    volume_claim: Annotated[str | None, Flag("Mounted at /data.")]
    patch: Annotated[Location | None, Flag("Merge this into the pods' specs.", "FILE.yaml")]


def check_options(image: str, options: KubernetesOptions) -> None:
    """Refuse what Kubernetes would, since a dry run has no server to ask."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]*", image, re.ASCII) or "//" in image:
        raise _invalid("image", image, "Write it like registry.example.com/findling:0.1.0.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for option, value in given.items():
        if option in _NAMES:
            pattern, limit = _NAMES[option]
            if len(value) > limit or not re.fullmatch(pattern, value):
                letters = "lower-case letters, digits and inner hyphens, starting with a letter"
                raise _invalid(option, value, f"Use at most {limit} {letters}.")
        elif option in _MIN_COUNTS and (type(value) is not int or value < _MIN_COUNTS[option]):
            raise _invalid(option, value, f"Give a whole number, {_MIN_COUNTS[option]} or more.")
        elif option.endswith("_memory") and not _bytes(value):
            raise _invalid(option, value, "Give a size with a unit, such as 4Gi or 1800M.")


def worker_size(options: KubernetesOptions, process_bytes: float) -> tuple[int, str, int]:
    """Return a worker pod's CPUs and memory, and the bytes at which Dask restarts a process."""
    cpus = max(options["worker_cpus"], options["gpus"])  # a process uses one GPU
    memory = options["worker_memory"] or f"{cpus * math.ceil(1.3 * process_bytes / 2**30)}Gi"
    limit = (_bytes(memory) - NANNY_BYTES) // cpus
    if limit < process_bytes:
        raise UsageError(
            f"A worker memory of {memory} is too little for {cpus} CPU(s), each of which runs a "
            f"process that needs {process_bytes / 1e9:g} GB with this method and backend.",
            f"Give at least {math.ceil((cpus * process_bytes + NANNY_BYTES) / 1e6)}M.",
        )
    return cpus, memory, limit


def default_job_name(store: str) -> str:
    """Name a job after its store, so that submitting to that store again finds it."""
    digest = hashlib.sha256(store.encode(errors="backslashreplace")).hexdigest()[:8]
    stem = store.rpartition("/")[2].lower().removesuffix(".zarr")
    readable = "-".join(["findling", *re.findall(r"[a-z0-9]+", stem)])
    return f"{readable[: MAX_NAME_LENGTH - len(digest) - 1].rstrip('-')}-{digest}"


def _bytes(quantity: str) -> int:
    """Return 0 for bare numbers and `m` (thousandths of a byte), which are likely slips."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([MGT]i?)", str(quantity))
    return round(float(match[1]) * _UNITS[match[2]]) if match else 0


def _invalid(option: str, value: object, remedy: str) -> UsageError:
    return UsageError(f"--{option.replace('_', '-')} cannot be {value!r}.", remedy)
