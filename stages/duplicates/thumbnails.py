"""The thumbnails stored for finding near-duplicates: 32 × 32 luma, and 8 × 8 chroma (the tint)."""

import numpy as np
from PIL import Image

from findling.storage_schemas.schemas.common import THUMBNAIL, TINT
from findling.storage_schemas.schemas.spec import Arrays

SIDE = 32
TINT_SIDE = 8


def thumbnail(image: Image.Image) -> Arrays:
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4).convert("YCbCr")
    return {
        THUMBNAIL: np.asarray(small)[..., 0],
        TINT: np.asarray(small.reduce(SIDE // TINT_SIDE))[..., 1:],
    }


def blank_thumbnail() -> Arrays:
    return {
        THUMBNAIL: np.zeros((SIDE, SIDE), np.uint8),
        TINT: np.zeros((TINT_SIDE, TINT_SIDE, 2), np.uint8),
    }
