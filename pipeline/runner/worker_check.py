"""Checks that a worker of an existing cluster has this code, this store and the source."""

import functools
import os
import socket
import time
import uuid
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import findling.pipeline
from findling.stages.sources.rows import Listing, locate
from findling.storage_schemas.errors import DiskFullError, FindlingError, UsageError
from findling.storage_schemas.fingerprint import content_digest, fingerprint
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files, explained, filesystem
from findling.storage_schemas.io.lease import Lease

STARTING_SECONDS = 60


@functools.cache
def code_digest() -> str:
    """Hash the installed code: two checkouts can share a version number and differ."""
    root = Path(findling.pipeline.__file__).parent.parent
    folders = [root / name for name in ("pipeline", "stages", "cluster", "storage_schemas")]
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    return content_digest({path.relative_to(root).as_posix(): path.read_bytes() for path in paths})


def _endpoint_digest() -> str:
    return fingerprint([os.environ.get(f"AWS_ENDPOINT_URL{suffix}") for suffix in ("", "_S3")])


@dataclass(frozen=True)
class WorkerCheck:
    code: str
    store: Files
    lease_key: str
    lease_token: str
    """Seeing it proves that the worker has this store, not another at the same path."""
    sample_files: tuple[str, ...]
    endpoint: str = field(default_factory=_endpoint_digest)
    made: float = field(default_factory=time.time)

    @classmethod
    def of(cls, held: Lease, listing: Listing) -> "WorkerCheck":
        spread = range(0, len(listing.files), -(-len(listing.files) // 4) or 1)
        samples = tuple(locate(listing.base, listing.files[row].file.key) for row in spread)
        return cls(code_digest(), held.files, held.key, held.holder.token, samples)

    def __call__(self) -> None:
        _check_once(self)


@functools.lru_cache(16)
def _check_once(expected: WorkerCheck) -> None:
    worker = f"A worker on {socket.gethostname()}"
    if code_digest() != expected.code:
        raise UsageError(
            f"{worker} has another findling than this one.",
            "Install the same version on every worker, and restart them.",
        )
    remedy = "Workers need the same mounts as this machine, and credentials in their environment."
    # Wait out an outage, unless the run has just begun and this worker has another S3 endpoint.
    is_late = time.time() - expected.made > STARTING_SECONDS
    patient = is_late or _endpoint_digest() == expected.endpoint
    try:
        lease = Files(expected.store.url, patient=patient).read(expected.lease_key)
        if lease is None or expected.lease_token.encode() not in lease:
            raise FindlingError(f"It does not see this run's {expected.store.url}.")
        probe = f"probe-{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        expected.store.write(probe, b"probe")
        expected.store.remove(probe)
    except DiskFullError:
        raise
    except FindlingError as error:
        raise UsageError(f"{worker} cannot use the store. {error.cause}", remedy) from None
    problems = list(takewhile(bool, (_problem_with(at, patient) for at in expected.sample_files)))
    if 0 < len(problems) == len(expected.sample_files):  # a stage may read no images
        raise UsageError(f"{worker} cannot read the source. {problems[0]}", remedy)


def _problem_with(location: str, patient: bool) -> str:
    try:
        opened, path = filesystem(location, patient=patient)
        with explained("read", location):
            opened.info(path)
    except FileNotFoundError:
        return f"It does not see {location}."
    except FindlingError as error:
        return error.cause
    return ""
