"""Finds whole poses among an image's tokens, given a few labelled ones.

Each keypoint gets a linear detector, and the labelled poses say where to expect it given the
others. That is a pictorial structure, which is fitted from a first guess by alternating the two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from findling.stages.context.tokens import stored_tokens
from findling.storage_schemas.schemas.context import WORKING_SIZE
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.tables import Table

RIDGE = 1.0
"""In mean variances of the tokens."""
TARGET_WIDTH, PEAK_REACH = 0.8, 2.5
"""In tokens: the Gaussian about a labelled point, and the window in which a peak is located."""
SOFTNESS = 0.2
SLACK, STIFFNESS = 0.1, 0.35
"""A keypoint loses this much response, times log(1 + d²), where d counts such shares of a pose."""
SIMILARITY_PRIOR = 0.15
"""Draws a pose's affine map towards a rotation and scaling."""
ITERATIONS, REWEIGHTINGS = 5, 3
MIN_RESPONSE, HALF_EXAMPLES = 0.55, 1.5
"""Of a pose's detectors, which give 0 on background and 1 on the labelled points. They respond less
after few examples. With this many, half as much will do, if a verified hit supports the image."""


class TokenMap(NamedTuple):
    tokens: Array
    """(token, channel), of unit length."""
    centres: Array
    """(token, 2): x and y in pixels."""
    step: float
    """The pixels between two tokens."""

    @classmethod
    def of(cls, grid: Array, size: Array) -> "TokenMap":
        steps = size / grid.shape[1::-1]
        centres = (np.argwhere(np.ones(grid.shape[:2]))[:, ::-1] + 0.5) * steps
        return cls(l2_normalise(grid).reshape(len(centres), -1), centres, steps.prod() ** 0.5)

    def squares(self, points: Array) -> Array:
        """Return (token, point): squared distances in pixels."""
        return np.asarray(np.square(self.centres[:, None] - points).sum(axis=2))

    def around(self, points: Array) -> Array:
        """Return (point, channel): the mean token at each point."""
        weights = np.exp(-0.5 * self.squares(points) / (TARGET_WIDTH * self.step) ** 2)
        return np.asarray(weights.T @ self.tokens / (weights.sum(axis=0)[:, None] + 1e-30))

    def peaks(self, responses: Array) -> Array:
        """Return (label, 2): where each column of (token, label) peaks, between the tokens."""
        is_near = (
            self.squares(self.centres[responses.argmax(axis=0)]) < (PEAK_REACH * self.step) ** 2
        )
        weights = is_near * np.exp((responses - responses.max(axis=0)) / SOFTNESS)
        return np.asarray(weights.T @ self.centres / weights.sum(axis=0)[:, None])


def token_maps(images: Table, ids: Array) -> Iterator[tuple[int, TokenMap]]:
    """Yield images' ids and tokens, a block at a time. Their pixels are those of level 0."""
    for block, positions in images.units_of(ids).items():
        first, sizes = block * images.span, images[block].read(WORKING_SIZE)
        grids = list(stored_tokens(images, range(first, first + len(sizes)), use=1))
        for image in ids[positions].tolist():
            yield image, TokenMap.of(grids[image - first], sizes[image - first])


class Pose(NamedTuple):
    labels: Array
    points: Array
    """(label, 2)."""
    scores: Array


@dataclass(frozen=True)
class PoseModel:
    shapes: Array
    """(example, label, 2), and NaN where an example has no such keypoint."""
    prototypes: Array
    """(label, channel): the mean token at the examples' keypoints."""
    background: Array
    detectors: Array
    """(channel, label)."""

    @classmethod
    def fit(cls, shapes: Array, maps: Sequence[TokenMap]) -> "PoseModel":
        """Learn exemplar-LDA detectors against all the tokens of `maps`, one for each shape."""
        is_known = np.isfinite(shapes[..., :1])
        at_points = np.array(list(map(TokenMap.around, maps, np.nan_to_num(shapes))))
        prototypes = (is_known * at_points).sum(axis=0) / is_known.sum(axis=0).clip(1)
        tokens = np.concatenate([each.tokens for each in maps])
        background, covariance = tokens.mean(axis=0), np.cov(tokens.T)
        covariance += (RIDGE * covariance.diagonal().mean() + 1e-9) * np.eye(len(covariance))
        detectors = np.linalg.solve(covariance, (prototypes - background).T)
        detectors /= np.vecdot(detectors.T, prototypes - background) + 1e-9
        return cls(shapes, prototypes, background, detectors)

    def adapted(self, maps: list[TokenMap], found: list[tuple[TokenMap, Pose]]) -> "PoseModel":
        """Self-training: learn the detectors again, from the examples' `maps` and found poses."""
        shapes = np.full((len(found), *self.shapes.shape[1:]), np.nan)
        for shape, (_, pose) in zip(shapes, found, strict=True):
            shape[pose.labels] = pose.points
        model = self.fit(np.vstack([self.shapes, shapes]), maps + [own for own, _ in found])
        return replace(model, shapes=self.shapes)

    def moved(self, image: TokenMap, pose: Pose) -> Pose:
        """Fit `pose` again. Its scores stay, since self-training raises those of mistakes too."""
        responses = (image.tokens - self.background) @ self.detectors
        again = self._refine(image, responses, pose.labels, pose.points) or pose
        return pose._replace(points=again.points[np.searchsorted(again.labels, pose.labels)])

    def nearest_tokens(self, image: TokenMap) -> Pose:
        """The baseline: each keypoint goes to the token that is most like its examples."""
        labels = np.flatnonzero(np.isfinite(self.shapes[..., 0]).any(axis=0))
        cosines = image.tokens @ l2_normalise(self.prototypes[labels]).T
        return Pose(labels, image.centres[cosines.argmax(axis=0)], cosines.max(axis=0))

    def poses(self, image: TokenMap, guesses: Sequence[Pose]) -> Iterator[Pose]:
        """Yield distinct poses, best first: from each guess, and from the detectors' own peaks."""
        responses = (image.tokens - self.background) @ self.detectors
        peaks, kinds = image.peaks(responses), np.unique(np.isfinite(self.shapes[..., 0]), axis=0)
        starts = [
            *(guess[:2] for guess in guesses),
            *((np.flatnonzero(k), peaks[k]) for k in kinds),
        ]
        fitted = filter(None, (self._refine(image, responses, *start) for start in starts))
        doubt = HALF_EXAMPLES / len(self.shapes) if guesses else 0
        kept, least = list[Pose](), MIN_RESPONSE / (1 + doubt)
        for pose in sorted(fitted, key=lambda each: -each.scores.sum()):
            if pose.scores.mean() >= least and not any(_meet(pose, k, image) for k in kept):
                kept.append(pose)
                yield pose

    def _refine(
        self, image: TokenMap, responses: Array, labels: Array, points: Array
    ) -> Pose | None:
        is_known = np.isfinite(self.shapes[..., 0])
        shapes = self.shapes[is_known[:, labels].sum(axis=1) >= is_known.sum(axis=1).clip(1, 3)]
        if not len(shapes):
            return None
        every = np.flatnonzero(np.isfinite(shapes[..., 0]).any(axis=0))
        shapes, found = shapes[:, every], np.full((len(self.prototypes), 2), np.nan)
        found[labels] = points
        found = found[every]
        for _ in range(ITERATIONS):
            weights = np.ones(len(every))
            for _ in range(REWEIGHTINGS):  # since some of the points are far off
                expected = np.nanmean([_aligned(each, found, weights) for each in shapes], axis=0)
                slack = max(SLACK * np.ptp(expected, axis=0).max(), image.step) ** 2
                weights = 1 / (1 + np.square(expected - found).sum(axis=1) / slack)
            merits = responses[:, every] - STIFFNESS * np.log1p(image.squares(expected) / slack)
            found = image.peaks(merits)
        return Pose(every, found, merits.max(axis=0).clip(0))


def _aligned(shape: Array, points: Array, weights: Array) -> Array:
    """Map `shape` by the affine transform that best takes it to `points`. Both may hold NaN."""
    both = np.isfinite(shape + points).all(axis=1)
    shares = weights[both] / weights[both].sum()
    origin, target = shares @ shape[both], shares @ points[both]
    source = shape[both] - origin
    own, cross = (source.T * shares @ other for other in (source, points[both] - target))
    turn = cross[0, 1] - cross[1, 0]
    similarity = SIMILARITY_PRIOR * np.array([[cross.trace(), turn], [-turn, cross.trace()]])
    prior = (SIMILARITY_PRIOR * own.trace() + 1e-9) * np.eye(2)
    return np.asarray((shape - origin) @ np.linalg.solve(own + prior, cross + similarity) + target)


def _meet(one: Pose, other: Pose, image: TokenMap) -> bool:
    """Tell whether two poses are of one object: a third of one's keypoints lie on the other's."""
    gaps = np.linalg.norm(one.points[:, None] - other.points, axis=2).min(axis=1)
    reach = max(SLACK * np.ptp(other.points, axis=0).max(), image.step)
    return bool(np.mean(gaps < reach) > 1 / 3)
