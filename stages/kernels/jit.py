"""The decorators that compile kernels, with a cache that survives damaged files and a full disk.

All of numba's options are set here. Its own cache loads whatever machine code it finds, and a
damaged file can abort the process.
"""

# Numba has no annotations, and pyproject.toml cannot exempt the methods that these classes inherit.
# mypy: disable-error-code="no-untyped-call"

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Bytes = NDArray[np.uint8]
P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """Compile a serial kernel; Dask supplies the parallelism.

    Keep kernels that call each other in one file: numba's cache misses edits to other files.
    """
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # numba has found no folder that it can write
        dispatcher._cache = _CheckedCache(function)  # where `cache=True` puts numba's own
    return cast("Callable[P, R]", dispatcher)


def leaf(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel that allocates no array, for calls from a hot loop.

    Its array arguments are not reference-counted, which would cost more than a short body does,
    and division follows IEEE rather than raising.
    """
    return kernel(function, error_model="numpy", forceinline=True, _nrt=False)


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


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        name, stamp = self._impl.filename_base, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, f"{name}.checked", stamp)

    def save_overload(self, sig: object, data: object) -> None:
        with contextlib.suppress(OSError):  # the next process then compiles it again
            super().save_overload(sig, data)
