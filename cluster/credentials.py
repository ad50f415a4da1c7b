"""Creates the TLS credentials with which the processes of one run authenticate each other.

    python -m findling.cluster.credentials FILE

writes them, unless the file exists. The processes trust each other equally, so they share one
self-signed certificate, which is also the only authority that they accept.
"""

import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def new_credentials() -> str:
    """Return a certificate and its private key, as one PEM text.

    Dask's `Security.temporary` makes a slow RSA key, which a node whose clock is behind refuses.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "findling")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Valid whatever the clocks say: the key is discarded with its run.
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + secret).decode()


def write_credentials(path: Path) -> None:
    """Write a file that only its owner can read. One that exists may be in use, and is kept."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(new_credentials())
        os.replace(draft.name, path)


def tls_environment(path: str) -> dict[str, str]:
    """Return the variables that make Dask accept only peers with the credentials at `path`."""
    roles = ("SCHEDULER", "WORKER", "CLIENT")
    files = [f"{role}__{part}" for role in roles for part in ("CERT", "KEY")]
    return {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        **{f"DASK_DISTRIBUTED__COMM__TLS__{name}": path for name in ("CA_FILE", *files)},
    }


if __name__ == "__main__":
    write_credentials(Path(sys.argv[1]))
