"""Validates the address of an existing scheduler without importing Dask, which is slow to load."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from findling.storage_schemas.errors import UsageError


@dataclass(frozen=True)
class SchedulerAddress:
    address: str
    tls_files: tuple[str | None, ...] = (None, None, None)
    """The authority's certificate, the client's, and the client's key."""

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("tcp", "tls") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UsageError(
                f"{self.address!r} is not a scheduler's address.",
                "Write tcp://HOST:PORT or tls://HOST:PORT.",
            )
        if any(self.tls_files) and not self.is_tls:
            raise UsageError(
                f"TLS certificates were given, but {self.address} is not encrypted.",
                "Write tls://HOST:PORT.",
            )

    @property
    def url(self) -> str:
        if "://" in self.address:
            return self.address
        return f"{'tls' if any(self.tls_files) else 'tcp'}://{self.address}"

    @property
    def is_tls(self) -> bool:
        return self.url.startswith("tls://")
