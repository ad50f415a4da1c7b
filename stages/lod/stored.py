"""An image's candidates as they are stored: scores are confidences, and embeddings mean tokens."""

import numpy as np

from findling.stages.instances import Instances
from findling.storage_schemas.schemas import encodings
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.spec import Arrays

TOKEN_LEVELS = 6
"""Quantisation levels per standard deviation. At 6, a stored token's cosine is 0.999."""


def no_candidates(channels: int) -> Instances:
    boxes, tokens = np.zeros((0, 4), np.float32), np.zeros((0, channels), np.float32)
    return Instances(boxes, np.zeros(0, np.float32), [], tokens)


def pack_candidates(candidates: Instances) -> Arrays:
    boxes, confidences = candidates.boxes.astype(np.float32), candidates.scores.astype(np.float32)
    tokens = encodings.quantise(candidates.embeddings, TOKEN_LEVELS)
    columns = (boxes, confidences, tokens, *encodings.pack_masks(candidates.masks))
    return dict(zip(stored.CANDIDATE_ARRAYS, columns, strict=True))


def unpack_candidates(image: Arrays) -> Instances:
    """`image` holds its rows of `CANDIDATE_ARRAYS`."""
    boxes, confidences, tokens, shapes, bits = (image[spec] for spec in stored.CANDIDATE_ARRAYS)
    return Instances(
        boxes, confidences, encodings.unpack_masks(shapes, bits), encodings.l2_normalise(tokens)
    )
