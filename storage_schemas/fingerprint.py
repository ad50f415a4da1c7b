"""Short SHA-256 hashes that identify settings and content."""

import hashlib
import json
import re
from collections.abc import Mapping

LENGTH = 12


def fingerprint(value: object) -> str:
    """Hash anything that JSON can hold. The order of a mapping's keys does not matter."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:LENGTH]


def is_fingerprint(text: str) -> bool:
    return re.fullmatch(f"[0-9a-f]{{{LENGTH}}}", text) is not None


def content_digest(files: Mapping[str, bytes]) -> str:
    return fingerprint({key: hashlib.sha256(data).hexdigest() for key, data in files.items()})


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
