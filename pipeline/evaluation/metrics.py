"""Class-agnostic detection metrics, in percent. A hit is an IoU of at least 0.5."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import Boxes, areas, pairwise_intersection, pairwise_iou

MIN_IOU = 0.5
ODAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))


@dataclass(frozen=True, eq=False)
class Overlaps:
    """What AP needs of one image: the overlap of its boxes or masks, best first, with the truth."""

    scores: NDArray[np.float64]
    iou: NDArray[np.float64]
    """(predicted, true) IoU."""
    inside_crowds: NDArray[np.float64]
    """(predicted, crowd): the share of each prediction's area that lies inside each crowd."""


@dataclass(frozen=True, eq=False)
class BoxComparison:
    """One image's predicted boxes, best first, beside its true ones."""

    boxes: Boxes
    scores: NDArray[np.float64]
    true_boxes: Boxes
    classes: tuple[str, ...]
    crowds: Boxes

    @cached_property
    def iou(self) -> NDArray[np.float64]:
        """(predicted, true) IoU."""
        return pairwise_iou(self.boxes, self.true_boxes)

    def overlaps(self) -> Overlaps:
        inside = _divide_or_zero(
            pairwise_intersection(self.boxes, self.crowds), areas(self.boxes)[:, None]
        )
        return Overlaps(self.scores, self.iou, inside)


def corloc(images: Sequence[BoxComparison]) -> float:
    """Return CorLoc, the share of all images whose best box hits a true box."""
    return 100 * sum(bool((image.iou[:1] >= MIN_IOU).any()) for image in images) / len(images)


def odap(images: Sequence[BoxComparison], threshold: float) -> float:
    """Return odAP (Vo et al., 2021), an average precision that compares no scores across images.

    Point m of the curve takes the first m boxes of each image, for m up to the most true boxes in
    any image, and at least 5. A box is correct if it is the earliest to hit some true box.
    """
    depth = max(5, *(len(image.true_boxes) for image in images))
    taken, correct, found = np.zeros((3, depth))
    for image in images:
        hits = image.iou[:depth] >= threshold
        taken[: len(hits)] += 1
        if hits.any():
            earliest = hits.argmax(axis=0)[hits.any(axis=0)]
            correct[np.unique(earliest)] += 1
            found += np.bincount(earliest, minlength=depth)
    precision = _divide_or_zero(correct.cumsum(), taken.cumsum())
    return float(100 * precision @ found / sum(len(image.true_boxes) for image in images))


def ap50(images: Sequence[Overlaps]) -> float:
    """Return COCO's 101-point average precision. Equal scores rank in the order of `images`."""
    scores, correct = (
        np.concatenate(part) for part in zip(*map(_match_greedily, images), strict=True)
    )
    hits = correct[np.argsort(-scores, kind="stable")].cumsum()
    recall = hits / sum(image.iou.shape[1] for image in images)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls never reached
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[np.searchsorted(recall, np.linspace(0, 1, 101))].mean())


def recall_by_class(images: Sequence[BoxComparison]) -> dict[str, float]:
    """Return the share of each class's true boxes that any predicted box hits."""
    found = defaultdict(list)
    for image in images:
        for name, column in zip(image.classes, image.iou.T, strict=True):
            found[name].append((column >= MIN_IOU).any())
    return {name: float(100 * np.mean(found[name])) for name in sorted(found)}


def purity(labels: Iterable[tuple[Hashable, str]]) -> float:
    """Return the share of (category, class) pairs whose class is their category's commonest."""
    members: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    for category, name in labels:
        members[category][name] += 1
    commonest = sum(max(counts.values()) for counts in members.values())
    return 100 * commonest / sum(counts.total() for counts in members.values())


def _match_greedily(image: Overlaps) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the score of each box that counts, and whether it is a true positive.

    Best first, each box takes the free true box that it overlaps most (the last of equals, as in
    pycocotools). One that takes none and lies half inside a crowd does not count.
    """
    correct = np.zeros(len(image.scores), dtype=bool)
    free = image.iou[:, ::-1].copy()
    for box in np.flatnonzero((free >= MIN_IOU).any(axis=1)):
        best = free[box].argmax()
        if free[box, best] >= MIN_IOU:
            correct[box] = True
            free[:, best] = 0
    is_counted = correct | ~(image.inside_crowds >= MIN_IOU).any(axis=1)
    return image.scores[is_counted], correct[is_counted]


def _divide_or_zero(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0))
