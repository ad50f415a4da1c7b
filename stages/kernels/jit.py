"""The one place that holds numba's options."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a serial kernel; Dask supplies the parallelism.

    Keep kernels that call each other in one file: numba's cache misses edits to other files.
    """
    return cast("Callable[P, R]", numba.njit(cache=True, nogil=True)(function))


def summing_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """The same, but free to reorder its additions, without which a sum is not vectorised."""
    compiled = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})(function)
    return cast("Callable[P, R]", compiled)


def leaf(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel that allocates no array, for calls from a hot loop.

    Its array arguments are not reference-counted, which would cost more than a short body does,
    and division follows IEEE rather than raising.
    """
    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
    return cast("Callable[P, R]", numba.njit(cache=True, nogil=True, **options)(function))
