"""Compact forms of embeddings and masks, and their inverses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.spec import Array, split

Mask = NDArray[np.bool_]


def l2_normalise(vectors: Array) -> NDArray[np.float32]:
    """Scale along the last axis; zero vectors stay zero."""
    scaled = vectors.astype(np.float32)
    lengths = np.sqrt(np.einsum("...i,...i->...", scaled, scaled))
    scaled /= np.maximum(lengths, 1e-12)[..., None]
    return scaled


def quantise(vectors: Array, levels: float) -> NDArray[np.int8]:
    """Quantise unit vectors to int8, with `levels` steps per standard deviation of an entry.

    More levels are more exact. Once compressed, an entry takes about log2(levels) + 2 bits.
    """
    steps = np.rint(vectors * np.float32(levels * np.sqrt(vectors.shape[-1])))
    return np.asarray(np.clip(steps, -127, 127), dtype=np.int8)


def pack_masks(masks: Sequence[Mask | None]) -> tuple[Array, Array]:
    """Return the masks' (n, 2) shapes, with 0, 0 for None, and their packed bits end to end."""
    shapes = [(0, 0) if mask is None else mask.shape for mask in masks]
    bits = [np.packbits(mask) for mask in masks if mask is not None]
    return np.array(shapes, np.int32).reshape(-1, 2), np.concatenate([np.zeros(0, np.uint8), *bits])


def unpack_masks(shapes: Array, bits: Array) -> list[Mask | None]:
    sizes = shapes.prod(axis=1)
    return [
        np.unpackbits(packed, count=size).reshape(shape).view(bool) if size else None
        for shape, size, packed in zip(shapes, sizes, split(bits, (sizes + 7) // 8), strict=False)
    ]
