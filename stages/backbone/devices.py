"""Finds the GPUs that can run the backbone, and assigns worker processes to them."""

import functools
import importlib.util
import logging
import os
import shutil

WORKER_BYTES = 1.5e9
"""The GPU memory that one worker needs for its CUDA context, the weights and one batch."""

log = logging.getLogger("findling")


def has_torch() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def gpu_workers() -> int:
    """Return how many workers the GPUs have room for; 0 if PyTorch has none to use."""
    # A driver's tool comes first, since importing PyTorch takes seconds.
    if not (any(map(shutil.which, ("nvidia-smi", "rocm-smi"))) and has_torch()):
        return 0
    sizes = [size for gpu in range(_gpu_count()) if (size := _usable_bytes(gpu))]
    return len(sizes) * int(0.7 * min(sizes, default=0) / WORKER_BYTES)


def own_device() -> str:
    """Return a GPU that works, spreading processes over them, or else the CPU."""
    count = _gpu_count()
    gpus = ((os.getpid() + step) % count for step in range(count))
    return next((f"cuda:{gpu}" for gpu in gpus if _usable_bytes(gpu)), "cpu")


@functools.cache
def _gpu_count() -> int:
    try:
        import torch

        return torch.cuda.device_count()
    except Exception as error:  # such as a CUDA library that does not load
        _explain("a GPU", error)
        return 0


@functools.cache
def _usable_bytes(gpu: int) -> int:
    """Return a GPU's memory, or 0 if a test product fails because it is too old or full."""
    import torch

    try:
        size = int(torch.cuda.get_device_properties(gpu).total_memory)
        square = torch.ones(8, 8, device=f"cuda:{gpu}")
        (square @ square).sum().item()  # errors show only when the result is fetched
    except Exception as error:  # PyTorch raises several unrelated kinds
        _explain(f"GPU {gpu}", error)
        return 0
    return size


def _explain(what: str, error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    log.warning("PyTorch cannot use %s: %s. If no GPU works, the CPU is used.", what, reason)
