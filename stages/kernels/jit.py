"""The decorators that compile kernels. All of numba's options are set here."""

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba

from findling.stages.kernels.cache import CheckedCache

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a serial kernel; Dask supplies the parallelism.

    Keep kernels that call each other in one file: numba's cache misses edits to other files.
    """
    return _compiled(function)


def summing_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel that may reorder its additions, which lets sums be vectorised."""
    return _compiled(function, fastmath={"reassoc", "contract"})


def leaf(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel that allocates no array, for calls from a hot loop.

    Its array arguments are not reference-counted, which would cost more than a short body does,
    and division follows IEEE rather than raising.
    """
    return _compiled(function, error_model="numpy", forceinline=True, _nrt=False)


def _compiled(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # numba has found no folder that it can write
        dispatcher._cache = CheckedCache(function)  # where `cache=True` puts numba's own
    return cast("Callable[P, R]", dispatcher)
