"""Whether this machine can run the backbone on a GPU."""

import importlib.util
import shutil

WORKER_BYTES = 1.5e9
"""Of a GPU's memory: a process's CUDA context, its weights and one batch."""


def has_torch() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def gpu_workers() -> int:
    """Return how many workers the GPUs have room for; 0 if PyTorch has none to use."""
    # A driver's tool comes first, since importing PyTorch takes seconds.
    if not (any(map(shutil.which, ("nvidia-smi", "rocm-smi"))) and has_torch()):
        return 0
    import torch

    gpus = range(torch.cuda.device_count())
    least = min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=0)
    return len(gpus) * int(0.7 * least / WORKER_BYTES)
