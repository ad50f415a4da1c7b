"""Interpolates a transformer's square grid of position embeddings to an image's patch grid."""

import numpy as np
from numpy.typing import NDArray


def stretch_positions(
    square: NDArray[np.float32], rows: int, columns: int, *, antialias: bool
) -> NDArray[np.float32]:
    """Resample (side, side, channel) to (rows × columns, channel), as PyTorch's bicubic does."""
    side, _, channels = square.shape
    stretched = _cubic_weights(side, rows, antialias) @ square.reshape(side, -1)
    stretched = _cubic_weights(side, columns, antialias) @ stretched.reshape(rows, side, channels)
    return stretched.reshape(-1, channels)


def _cubic_weights(old: int, new: int, antialias: bool) -> NDArray[np.float32]:
    """Return (new, old) weights. Antialiasing drops taps past the edge; else the edge repeats."""
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    width, a = (max(old / new, 1), -0.5) if antialias else (1, -0.75)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / width
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    weights = np.where(x < 1, near, np.where(x < 2, far, 0)) @ np.eye(old)[taps.clip(0, old - 1)]
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), dtype=np.float32)
