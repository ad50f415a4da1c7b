"""An image's candidates as they are stored."""

import numpy as np

from findling.stages.instances import Instances
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.encodings import (
    Mask,
    l2_normalise,
    pack_masks,
    quantise,
    unpack_masks,
)
from findling.storage_schemas.schemas.spec import Arrays

Found = Instances[Mask]
"""An image's candidates. The scores are confidences, and the embeddings mean patch tokens."""

TOKEN_LEVELS = 6
"""Quantisation levels per standard deviation. At 6, a stored token's cosine is 0.999."""


def no_candidates(channels: int) -> Found:
    return Instances(
        np.zeros((0, 4), np.float32),
        np.zeros(0, np.float32),
        [],
        np.zeros((0, channels), np.float32),
    )


def pack_candidates(candidates: Found) -> Arrays:
    shapes, bits = pack_masks(candidates.masks)
    return {
        stored.CANDIDATE_BOX: candidates.boxes.astype(np.float32),
        stored.CANDIDATE_CONFIDENCE: candidates.scores.astype(np.float32),
        stored.CANDIDATE_TOKEN: quantise(candidates.embeddings, TOKEN_LEVELS),
        stored.CANDIDATE_SHAPE: shapes,
        stored.CANDIDATE_BITS: bits,
    }


def unpack_candidates(image: Arrays) -> Found:
    """`image` holds its rows of `CANDIDATE_ARRAYS`."""
    return Instances(
        image[stored.CANDIDATE_BOX],
        image[stored.CANDIDATE_CONFIDENCE],
        unpack_masks(image[stored.CANDIDATE_SHAPE], image[stored.CANDIDATE_BITS]),
        l2_normalise(image[stored.CANDIDATE_TOKEN]),
    )
