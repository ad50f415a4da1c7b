"""Validates the address of an existing scheduler without importing Dask, which is slow to load."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from findling.storage_schemas.errors import UsageError


@dataclass(frozen=True)
class SchedulerAddress:
    address: str
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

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
        if self._has_certificates and not self.is_tls:
            raise UsageError(
                f"TLS certificates were given, but {self.address} is not encrypted.",
                "Write tls://HOST:PORT.",
            )

    @property
    def _has_certificates(self) -> bool:
        return bool(self.tls_ca_file or self.tls_cert or self.tls_key)

    @property
    def url(self) -> str:
        if "://" in self.address:
            return self.address
        return f"{'tls' if self._has_certificates else 'tcp'}://{self.address}"

    @property
    def is_tls(self) -> bool:
        return self.url.startswith("tls://")
