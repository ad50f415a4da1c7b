"""Opens single-threaded ONNX Runtime sessions, once per process, and checks their accuracy."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from findling.storage_schemas.errors import FindlingError

P = ParamSpec("P")
T = TypeVar("T")

MIN_AGREEMENT = 0.95
"""The mean cosine similarity to float32. It is usually 0.99, and near 0 if int8 sums saturate."""


def once_per_process(load: Callable[P, T]) -> Callable[P, T]:
    """Cache `load` behind a lock, so that two threads never each load a copy."""
    cached, lock = cast("Callable[P, T]", functools.cache(load)), threading.Lock()

    @functools.wraps(load)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        with lock:
            return cached(*arguments, **options)

    return shared


def open_session(graph: Path | bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case it was imported before findling
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it keeps a plan, and its memory, for every shape
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def refuse_disagreement(network: str, cosine: float) -> None:
    if not cosine > MIN_AGREEMENT:
        raise FindlingError(
            f"The {network} gives wrong results here (cosine {cosine:.2f}).",
            "Use --set features.precision=float32.",
        )
