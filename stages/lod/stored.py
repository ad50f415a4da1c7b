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
    boxes, tokens = np.zeros((0, 4), np.float32), np.zeros((0, channels), np.float32)
    return Instances(boxes, np.zeros(0, np.float32), [], tokens)


def pack_candidates(candidates: Found) -> Arrays:
    boxes, confidences = candidates.boxes.astype(np.float32), candidates.scores.astype(np.float32)
    tokens = quantise(candidates.embeddings, TOKEN_LEVELS)
    columns = (boxes, confidences, tokens, *pack_masks(candidates.masks))
    return dict(zip(stored.CANDIDATE_ARRAYS, columns, strict=True))


def unpack_candidates(image: Arrays) -> Found:
    """`image` holds its rows of `CANDIDATE_ARRAYS`."""
    boxes, confidences, tokens, shapes, bits = (image[spec] for spec in stored.CANDIDATE_ARRAYS)
    return Instances(boxes, confidences, unpack_masks(shapes, bits), l2_normalise(tokens))
