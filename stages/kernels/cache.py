"""Numba's cache of compiled kernels, made to survive damaged files and a full disk.

Numba itself loads whatever machine code it finds, and a damaged file can abort the process.
"""

# Numba has no annotations, and pyproject.toml cannot exempt the methods that these classes inherit.
# mypy: disable-error-code="no-untyped-call"

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


class _CheckedFiles(IndexDataCacheFile):
    """Stores each entry with a checksum, and with its key in case the index is wrong."""

    def save(self, key: object, data: object) -> None:
        entry = dumps((key, data))
        super().save(key, (zlib.crc32(entry), entry))

    def load(self, key: object) -> object:
        with contextlib.suppress(Exception):  # a damaged pickle can raise any error
            checksum, entry = super().load(key)
            if zlib.crc32(entry) == checksum:
                own_key, data = pickle.loads(entry)
                return data if own_key == key else None
        return None

    def _load_index(self) -> Any:
        with contextlib.suppress(Exception):
            index = super()._load_index()
            if set(index.values()) == {self._data_name(n + 1) for n in range(len(index))}:
                return index
        return {}


class CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        name, stamp = self._impl.filename_base, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, f"{name}.checked", stamp)

    def save_overload(self, sig: object, data: object) -> None:
        with contextlib.suppress(OSError):  # the next process then compiles it again
            super().save_overload(sig, data)
