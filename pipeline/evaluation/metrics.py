"""Class-agnostic measures of ranked boxes, in percent. A hit is an IoU of at least 0.5."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import areas, pairwise_iou, shared_areas

Boxes = NDArray[np.float64]
"""(box, 4): x0, y0, x1, y1 in 0-based pixel edges."""

HIT = 0.5
ODAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))


@dataclass(frozen=True, eq=False)
class Overlaps:
    """How one image's predicted boxes or masks, best first, lie on its true ones."""

    scores: NDArray[np.float64]
    with_objects: NDArray[np.float64]
    """(predicted, true) IoU."""
    inside_crowds: NDArray[np.float64]
    """(predicted, crowd): shares of the predicted area."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """One image's predicted boxes, best first, beside its true ones."""

    boxes: Boxes
    scores: NDArray[np.float64]
    true_boxes: Boxes
    classes: tuple[str, ...]
    crowds: Boxes

    @cached_property
    def overlaps(self) -> NDArray[np.float64]:
        """(predicted, true) IoU."""
        return pairwise_iou(self.boxes, self.true_boxes)

    def for_ap(self) -> Overlaps:
        inside = _ratio(shared_areas(self.boxes, self.crowds), areas(self.boxes)[:, None])
        return Overlaps(self.scores, self.overlaps, inside)


def corloc(images: Sequence[Comparison]) -> float:
    """Return the share of images whose best box hits a true box. No box is a miss."""
    return 100 * sum(bool((image.overlaps[:1] >= HIT).any()) for image in images) / len(images)


def odap(images: Sequence[Comparison], threshold: float) -> float:
    """Return the average precision of Vo et al., which never compares scores across images.

    Point m of the curve takes the first m boxes of each image, for m up to the most true boxes in
    any image, and at least 5. A box is correct if it is the earliest to hit some true box.
    """
    depth = max(5, *(len(image.true_boxes) for image in images))
    taken, correct, found = np.zeros((3, depth))
    for image in images:
        hits = image.overlaps[:depth] >= threshold
        taken[: len(hits)] += 1
        if hits.any():
            earliest = hits.argmax(axis=0)[hits.any(axis=0)]
            correct[np.unique(earliest)] += 1
            found += np.bincount(earliest, minlength=depth)
    precision = _ratio(correct.cumsum(), taken.cumsum())
    return float(100 * precision @ found / sum(len(image.true_boxes) for image in images))


def ap50(images: Sequence[Overlaps]) -> float:
    """Return COCO's 101-point average precision. Equal scores rank in the order of `images`."""
    scores, correct = (np.concatenate(part) for part in zip(*map(_judge, images), strict=True))
    hits = correct[np.argsort(-scores, kind="stable")].cumsum()
    recall = hits / sum(image.with_objects.shape[1] for image in images)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls never reached
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[np.searchsorted(recall, np.linspace(0, 1, 101))].mean())


def recall_by_class(images: Sequence[Comparison]) -> dict[str, float]:
    """Return the share of each class's true boxes that any predicted box hits."""
    found = defaultdict(list)
    for image in images:
        for name, column in zip(image.classes, image.overlaps.T, strict=True):
            found[name].append((column >= HIT).any())
    return {name: float(100 * np.mean(found[name])) for name in sorted(found)}


def purity(labels: Iterable[tuple[Hashable, str]]) -> float:
    """Return the share of (category, class) pairs whose class is their category's commonest."""
    members: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    for category, name in labels:
        members[category][name] += 1
    commonest = sum(max(counts.values()) for counts in members.values())
    return 100 * commonest / sum(counts.total() for counts in members.values())


def _judge(image: Overlaps) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the score of each box that counts, and whether it is right.

    Best first, each box takes the free true box that it overlaps most (the last of equals, as in
    pycocotools). One that takes none and lies half inside a crowd does not count.
    """
    correct = np.zeros(len(image.scores), dtype=bool)
    free = image.with_objects[:, ::-1].copy()
    for box in np.flatnonzero((free >= HIT).any(axis=1)):
        best = free[box].argmax()
        if free[box, best] >= HIT:
            correct[box] = True
            free[:, best] = 0
    counts = correct | ~(image.inside_crowds >= HIT).any(axis=1)
    return image.scores[counts], correct[counts]


def _ratio(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0))
