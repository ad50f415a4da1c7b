"""The one place that holds numba's options."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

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
