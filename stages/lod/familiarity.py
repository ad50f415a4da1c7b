"""Which looks make clear objects in this collection.

The head doubts an object that is crowded or half hidden. If it was sure of others that look the
same, the object is likely real; and the other way round.
"""

import numpy as np
from numpy.typing import NDArray

from findling.stages.lod.candidates import covers_of, embed, stored_candidates
from findling.stages.lod.head.network import Floats
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise, unpack_tokens
from findling.storage_schemas.schemas.spec import Arrays

MIN_CONFIDENCE, MAX_EXAMPLES = 0.05, 32
"""Of the candidates that an image gives to learn from."""
SURE = 0.2
MIN_RIDGE, EXAMPLES_PER_RIDGE = 10, 250
"""A few images teach next to nothing, and many still only what kinds have in common."""


def examples(image: Arrays) -> Arrays:
    outlines, confidences = stored_candidates(image)
    chosen = np.flatnonzero(confidences > MIN_CONFIDENCE)[:MAX_EXAMPLES]
    covers = covers_of([outlines[index] for index in chosen], *image[stored.GRID].tolist())
    embeddings = embed(covers, unpack_tokens(image[stored.TOKENS]))
    return {
        stored.SAMPLE_EMBEDDING: quantise(embeddings, levels=8),
        stored.SAMPLE_CONFIDENCE: confidences[chosen],
    }


def fit(sample: Arrays) -> NDArray[np.float64]:
    """Ridge regression to log confidence. Its bias puts the sure candidates at 0 on average, so
    that scores mean the same in every collection.
    """
    embeddings = l2_normalise(sample[stored.SAMPLE_EMBEDDING]).astype(np.float64)
    confidences, channels = sample[stored.SAMPLE_CONFIDENCE], embeddings.shape[1]
    if not (confidences > SURE).any():
        return np.zeros(channels + 1)
    centred = embeddings - embeddings.mean(axis=0)
    ridge = max(MIN_RIDGE, len(embeddings) / EXAMPLES_PER_RIDGE) * np.eye(channels)
    weights = np.linalg.solve(centred.T @ centred + ridge, centred.T @ np.log(confidences))
    return np.append(weights, -(embeddings[confidences > SURE] @ weights).mean())


def familiarity(embeddings: Floats, model: NDArray[np.float64]) -> Floats:
    """Return about 1 for looks that are usually clear objects, and less for others."""
    return np.asarray(np.exp(embeddings @ model[:-1] + model[-1]), np.float32)
