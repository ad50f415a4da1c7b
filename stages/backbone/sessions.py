"""ONNX graphs: built once on each machine, checked on each worker, and run on one core."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import platformdirs
from filelock import FileLock

from findling.storage_schemas.errors import FindlingError

P = ParamSpec("P")
T = TypeVar("T")

LEAST_AGREEMENT = 0.95
"""Mean cosine to float32. It is about 0.99, and near 0 where int8 sums saturate."""


def cache_folder() -> Path:
    return Path(os.environ.get("FINDLING_CACHE") or platformdirs.user_cache_dir("findling"))


def build_once(paths: Sequence[Path], build: Callable[[], None]) -> None:
    """`build` writes these files of the cache, the last of them last and in one step."""
    if all(path.exists() for path in paths):
        return
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(paths[-1].with_suffix(".lock")):
            if not all(path.exists() for path in paths):
                build()
    except OSError as error:
        raise FindlingError(
            f"Cannot keep the network in {cache_folder()}: {error.strerror}.",
            "Set FINDLING_CACHE to a folder that can be written.",
        ) from None


def once_per_process(load: Callable[P, T]) -> Callable[P, T]:
    """Unlike a plain cache, this keeps two threads from each loading a copy."""
    cached, lock = cast("Callable[P, T]", functools.cache(load)), threading.Lock()

    @functools.wraps(load)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        with lock:
            return cached(*arguments, **options)

    return shared


def open_session(graph: Path | bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it keeps a plan, and its memory, for every shape
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def refuse_disagreement(network: str, cosine: float) -> None:
    if not cosine > LEAST_AGREEMENT:
        raise FindlingError(
            f"The {network} gives wrong results here (cosine {cosine:.2f}).",
            f"Delete {cache_folder()} and try again. If it stays, use "
            "--set features.precision=float32.",
        )
