"""Random generators seeded by image keys, so that samples depend on neither ids nor scheduling."""

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.common import BLOCK_IMAGES, HASHES
from findling.storage_schemas.tables import Table


def key_hashes(images: Table, ids: range) -> NDArray[np.uint64]:
    return np.stack(images.per_image(HASHES, ids))[:, 0]


def generator(key_hash: np.uint64, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, int(key_hash)])


def span_for(images: int) -> int:
    """Return how many image ids go in a unit, for tasks that take milliseconds per image."""
    blocks = 2
    while blocks < 16 and images > 16 * blocks * BLOCK_IMAGES:
        blocks *= 2
    return blocks * BLOCK_IMAGES
