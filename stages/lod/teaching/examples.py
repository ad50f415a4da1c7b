"""Candidates as the classifier sees them."""

from collections.abc import Iterable

import numpy as np

from findling.stages.lod.stored import TOKEN_LEVELS
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.backbone import CLASS_TOKEN
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.spec import Array, Arrays
from findling.storage_schemas.units import Unit

IMAGE_SPECS = (HASHES, GEOMETRY, CLASS_TOKEN)
CANDIDATE_SPECS = (
    stored.CANDIDATE_BOX,
    stored.CANDIDATE_CONFIDENCE,
    stored.CANDIDATE_TOKEN,
    stored.CANDIDATE_CROP,
)
SIZE_LEVELS = 16


def examples_of(image: Arrays) -> Array:
    """Return records of an image's candidates, given its `IMAGE_SPECS` and `CANDIDATE_SPECS`.

    The features are the candidate's token, its crop's and its image's, and then its size.
    """
    boxes, tokens = image[stored.CANDIDATE_BOX], image[stored.CANDIDATE_TOKEN]
    scene = np.broadcast_to(quantise(l2_normalise(image[CLASS_TOKEN]), TOKEN_LEVELS), tokens.shape)
    side = max(np.sqrt(image[GEOMETRY][:2].prod(dtype=float)), 1)
    sizes = np.rint(SIZE_LEVELS * np.log((boxes[:, 2:] - boxes[:, :2]).clip(1) / side))
    features = np.hstack([tokens, image[stored.CANDIDATE_CROP], scene, sizes.clip(-127, 127)])
    contents = np.full(len(boxes), image[HASHES][1])
    return _records(contents, boxes, image[stored.CANDIDATE_CONFIDENCE], features)


def parts_of(examples: Array) -> Array:
    """Return (example, 3, channel): the three tokens, of unit length or else zero."""
    tokens = examples["features"][:, :-2]
    return l2_normalise(tokens.reshape(len(tokens), 3, tokens.shape[1] // 3))


def no_examples(channels: int) -> Array:
    return _records(*map(np.zeros, (0, (0, 4), 0, (0, 3 * channels + 2))))


def to_arrays(examples: Array) -> Arrays:
    return {spec: examples[spec.name.removeprefix("example_")] for spec in stored.EXAMPLE_ARRAYS}


def read_examples(units: Iterable[Unit]) -> Array:
    return np.concatenate([_records(*map(unit.read, stored.EXAMPLE_ARRAYS)) for unit in units])


def _records(contents: Array, boxes: Array, confidences: Array, features: Array) -> Array:
    fields = [("content", "u8"), ("box", "f4", 4), ("confidence", "f4")]
    records = np.zeros(len(contents), [*fields, ("features", "i1", features.shape[1])])
    records["content"], records["box"] = contents, boxes
    records["confidence"], records["features"] = confidences, features
    return records
