"""The precision-recall curve of transferred keypoints (Doersch et al., section 4.3)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class TrueKeypoint(NamedTuple):
    key: str
    label: int
    x: float
    y: float
    object_side: float
    """The longer side of its object's box."""


class FoundKeypoint(NamedTuple):
    key: str
    label: int
    x: float
    y: float
    score: float
    object: int
    """Keypoints of one image with the same number belong together."""


@dataclass(frozen=True)
class PrecisionRecall:
    """Recall and precision in percent, after each keypoint in order of falling score."""

    recall: list[float]
    precision: list[float]

    @property
    def final_recall(self) -> float:
        return self.recall[-1] if self.recall else 0.0

    def area(self, up_to_recall: float = 100.0) -> float:
        """Return the area under the curve up to a recall, in percent and not rescaled."""
        gains = np.diff(np.minimum(self.recall, up_to_recall), prepend=0)
        return float(gains @ self.precision / 100)


def precision_recall(
    found: Sequence[FoundKeypoint], truth: Sequence[TrueKeypoint], tolerance: float
) -> PrecisionRecall:
    """Match found keypoints to true ones in order of falling score, breaking ties by key.

    A keypoint is correct if the nearest true one with its label is still unmatched, and closer than
    `tolerance` times its object's longer side. All others, repeats included, are false.
    """
    candidates = defaultdict(list)
    for index, true in enumerate(truth):
        candidates[true.key, true.label].append(index)
    claimed: set[int] = set()
    recall, precision = [], []
    for count, guess in enumerate(sorted(found, key=lambda one: (-one.score, one.key)), 1):
        distances = [
            (math.hypot(truth[index].x - guess.x, truth[index].y - guess.y), index)
            for index in candidates[guess.key, guess.label]
        ]
        if distances:
            distance, nearest = min(distances)
            if distance < tolerance * truth[nearest].object_side:
                claimed.add(nearest)
        recall.append(100 * len(claimed) / len(truth))
        precision.append(100 * len(claimed) / count)
    return PrecisionRecall(recall, precision)
