"""Builds a network's ONNX graphs once per machine, and opens and checks them once per process."""

import functools
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from findling.storage_schemas.errors import FindlingError

P = ParamSpec("P")
T = TypeVar("T")
Tensors = Mapping[str, NDArray[np.float32]]
Built = tuple[Sequence[bytes], Tensors]
"""A network's graphs, and the arrays that go with them."""

MIN_AGREEMENT = 0.95
"""The mean cosine similarity to float32. It is usually 0.99, and near 0 if int8 sums saturate."""

log = logging.getLogger("findling")


def built_once(
    stem: str, suffixes: Sequence[str], build: Callable[[], Built]
) -> tuple[Sequence[Path | bytes], Tensors]:
    """Return the cached graphs' paths and arrays, calling `build` if any is missing or damaged.

    If the cache cannot be written, return the graphs themselves instead.
    """
    folder = Path(os.environ.get("FINDLING_CACHE") or platformdirs.user_cache_dir("findling"))
    paths = [*(folder / f"{stem}{suffix}.onnx" for suffix in suffixes), folder / f"{stem}.npz"]
    built = None
    try:
        if not _are_intact(paths):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{stem}.lock"):
                if not _are_intact(paths):
                    built = build()
                    _write(paths, *built)
    except OSError as error:
        remedy = "Each process builds it anew, until FINDLING_CACHE names a writable folder."
        log.warning("Cannot keep the network in %s: %s. %s", folder, error.strerror, remedy)
        return built or build()
    with np.load(paths[-1]) as arrays:
        return paths[:-1], dict(arrays)


def _digests(paths: Sequence[Path]) -> bytes:
    lines = ""
    for path in paths:
        with path.open("rb") as file:
            lines += hashlib.file_digest(file, "sha256").hexdigest() + "\n"
    return lines.encode()


def _are_intact(paths: Sequence[Path]) -> bool:
    try:
        return paths[-1].with_suffix(".sha256").read_bytes() == _digests(paths)
    except OSError:
        return False


def _write(paths: Sequence[Path], graphs: Sequence[bytes], arrays: Mapping[str, Any]) -> None:
    try:
        for path, graph in zip(paths[:-1], graphs, strict=True):
            path.write_bytes(graph)
        np.savez(paths[-1], **arrays)
        paths[-1].with_suffix(".sha256").write_bytes(_digests(paths))
    except OSError:
        for path in paths:  # on a full disk, the run needs the space
            path.unlink(missing_ok=True)
        raise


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
    options.enable_cpu_mem_arena = False  # else each of many sessions would keep its own
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def refuse_disagreement(network: str, cosine: float) -> None:
    if not cosine > MIN_AGREEMENT:
        raise FindlingError(
            f"The {network} gives wrong results here (cosine {cosine:.2f}).",
            "Use --set features.precision=float32.",
        )
