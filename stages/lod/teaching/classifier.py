"""Kernel ridge regression on candidates: whether each is wanted, and which class it has."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from findling.stages.lod.head.network import sigmoid
from findling.stages.lod.stored import TOKEN_LEVELS
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import CLASS_TOKEN, GEOMETRY, HASHES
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

BACKGROUND, ANY_CLASS = -1, -2
"""Targets beside the classes, which count from 0."""
SHARPNESS, SIZE_SHARPNESS = 1.5, 0.1
"""Of the kernel: by the cosine distance of the features, and by the squared log ratio of sizes."""
SCENE_WEIGHT, LARGE_SIDE = 0.4, 0.18
"""An object that fills this share of its picture's side is also told by the picture as a whole."""
RIDGE = 0.3
CLASS_GAIN, WANTED_GAIN = 6, 6
"""From the regression's outputs to logits."""
GUESSES, CLOSE_GUESS = 3, 0.25
"""An object has up to so many classes, of those that are at least this likely beside the best."""
EVEN_CONFIDENCE, EVEN_SCORE = 0.13, 0.35
"""Where a surely wanted candidate is just exported: by a taught head, and else by discovery."""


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
    return _records(np.zeros(0), np.zeros((0, 4)), np.zeros(0), np.zeros((0, 3 * channels + 2)))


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


class Guesses(NamedTuple):
    rows: Array
    """The candidate of each."""
    classes: Array
    scores: Array


@dataclass(frozen=True)
class Classifier:
    examples: Array
    centre: Array
    weights: Array
    """(example, 1 + class). The first column tells wanted objects from the background."""

    @classmethod
    def fit(
        cls, examples: Array, targets: Array, trust: Array, classes: int, centre: Array
    ) -> "Classifier":
        """The less an example's `trust`, which is at most 1, the less it has to be fitted."""
        weights = np.zeros((len(examples), 1 + classes), np.float32)
        kernel = cls(examples, centre, weights).kernel(examples)
        is_wanted = targets != BACKGROUND
        weights[:, 0] = np.linalg.solve(kernel + np.diag(RIDGE / trust), is_wanted - 0.5)
        known = np.flatnonzero(targets >= 0)
        # A common class must not drown a rare one.
        shares = np.sqrt(10 / np.bincount(targets[known]).clip(1))[targets[known]]
        inner = kernel[np.ix_(known, known)] + np.diag(RIDGE / (trust[known] * shares))
        weights[known, 1:] = np.linalg.solve(inner, np.eye(classes)[targets[known]])
        return cls(examples, centre, weights)

    @classmethod
    def read(cls, unit: Unit) -> "Classifier":
        return cls(read_examples([unit]), *map(unit.read, stored.CLASSIFIER_ARRAYS))

    def to_arrays(self) -> Arrays:
        own = {stored.CLASSIFIER_CENTRE: self.centre, stored.CLASSIFIER_WEIGHTS: self.weights}
        return {**to_arrays(self.examples), **own}

    def kernel(self, candidates: Array) -> Array:
        """Return (candidate, example)."""
        (features, sizes), (own_features, own_sizes) = self._features(candidates), self._own
        distances = sum(np.subtract.outer(*pair) ** 2 for pair in zip(sizes.T, own_sizes.T))  # noqa: B905
        cosines = features @ own_features.T
        return np.asarray(np.exp(SHARPNESS * (cosines - 1) - SIZE_SHARPNESS * distances))

    def predict(self, candidates: Array) -> tuple[Array, Array]:
        """Return the probability that each is wanted, and (candidate, class) probabilities."""
        outputs = self.kernel(candidates) @ self.weights
        has_examples = self.weights[:, 1:].any(axis=0)
        odds = np.exp(CLASS_GAIN * outputs[:, 1:]) * has_examples
        totals = odds.sum(axis=1, keepdims=True).clip(1e-30)
        return sigmoid(WANTED_GAIN * outputs[:, 0]), odds / totals

    @cached_property
    def _own(self) -> tuple[Array, Array]:
        return self._features(self.examples)

    def _features(self, candidates: Array) -> tuple[Array, Array]:
        parts = parts_of(candidates)
        sizes = candidates["features"][:, -2:] / np.float32(SIZE_LEVELS)
        scene_shares = SCENE_WEIGHT * sigmoid(3 * (sizes.mean(axis=1) - np.log(LARGE_SIDE)))
        shares = np.column_stack([np.ones(len(parts)), parts[:, 1].any(axis=1), scene_shares])
        weighted = l2_normalise(parts - self.centre) * shares[..., None]
        return l2_normalise(weighted.reshape(len(parts), self.centre.size)), sizes


def guesses(odds: Array, is_wanted: Array, probabilities: Array) -> Guesses:
    """Score candidates' likely classes, given their odds of being objects and what `predict` says.

    An object at even odds is exported, under its best class however unsure that is, since a wrong
    name is mended sooner than a missing box. Its other classes score under 0.5.
    """
    odds = odds * is_wanted
    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, :GUESSES]
    likely = np.take_along_axis(probabilities, ranked, axis=1)
    rows, places = np.nonzero(likely > CLOSE_GUESS * likely[:, :1])
    is_exported = (odds[rows] >= 1) & (places == 0)
    scores = (is_exported + likely[rows, places] * (odds / (odds + 1))[rows]) / 2
    return Guesses(rows, ranked[rows, places], scores)
