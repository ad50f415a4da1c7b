"""Detection metrics, in percent. A hit is an IoU of at least 0.5."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import Boxes, areas, pairwise_intersection, pairwise_iou

MIN_IOU = 0.5
WRONG, IGNORED = -1, -2
ODAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))


@dataclass(frozen=True, eq=False)
class Overlaps:
    """The hits among one image's boxes or masks, best first, and its true ones.

    Only hits are kept, since the whole IoU matrix of a crowded image takes megabytes.
    """

    scores: NDArray[np.float64]
    true_count: int
    hits: NDArray[np.intp]
    """(hit, 2): a prediction and a true object. By prediction, then by falling IoU."""
    iou: NDArray[np.float64]
    """Of each hit."""
    in_crowd: NDArray[np.bool_]
    """Whether half of each prediction's area lies inside a crowd."""

    @classmethod
    def of(
        cls, scores: NDArray[np.float64], iou: NDArray[np.float64], inside: NDArray[np.float64]
    ) -> "Overlaps":
        """Take (predicted, true) IoU, and the (predicted, crowd) shares of area inside crowds."""
        rows, columns = np.nonzero(iou >= MIN_IOU)
        order = np.lexsort((-columns, -iou[rows, columns], rows))  # last of equals, as in COCO
        hits = np.column_stack([rows, columns])[order]
        in_crowd = np.asarray((inside >= MIN_IOU).any(axis=1))
        return cls(scores, iou.shape[1], hits, iou[rows, columns][order], in_crowd)

    def match(self, allowed: NDArray[np.bool_] | None = None) -> NDArray[np.intp]:
        """Return each prediction's true object, or `WRONG` or `IGNORED`, by the `allowed` hits.

        Best first, each takes the free true object that it overlaps most. One that takes none and
        lies in a crowd is ignored.
        """
        matches, taken = np.where(self.in_crowd, IGNORED, WRONG), set()
        for row, column in (self.hits if allowed is None else self.hits[allowed]).tolist():
            if matches[row] < 0 and column not in taken:
                matches[row] = column
                taken.add(column)
        return matches


@dataclass(frozen=True, eq=False)
class BoxComparison:
    """One image's predicted boxes, best first, beside its true ones."""

    boxes: Boxes
    scores: NDArray[np.float64]
    true_boxes: Boxes
    classes: tuple[str, ...]
    crowds: Boxes
    categories: Sequence[Hashable] = ()
    """Of each predicted box; None for the uncategorised."""

    @cached_property
    def overlaps(self) -> Overlaps:
        inside = _divide_or_zero(
            pairwise_intersection(self.boxes, self.crowds), areas(self.boxes)[:, None]
        )
        return Overlaps.of(self.scores, pairwise_iou(self.boxes, self.true_boxes), inside)


def corloc(images: Sequence[BoxComparison]) -> float:
    """Return CorLoc, the share of all images whose best box hits a true box."""
    best = (pairwise_iou(image.boxes[:1], image.true_boxes) for image in images)
    return 100 * sum(bool((iou >= MIN_IOU).any()) for iou in best) / len(images)


def odap(images: Sequence[BoxComparison], threshold: float) -> float:
    """Return odAP (Vo et al., 2021), an average precision that compares no scores across images.

    Point m of the curve takes the first m boxes of each image, for m up to the most true boxes in
    any image, and at least 5. A box is correct if it is the earliest to hit some true box.
    """
    depth = max(5, *(len(image.true_boxes) for image in images))
    taken, correct, found = np.zeros((3, depth))
    for image in (image.overlaps for image in images):
        rows, columns = image.hits[(image.iou >= threshold) & (image.hits[:, 0] < depth)].T
        earliest = rows[np.unique(columns, return_index=True)[1]]
        taken[: len(image.scores)] += 1
        correct[np.unique(earliest)] += 1
        found += np.bincount(earliest, minlength=depth)
    precision = _divide_or_zero(correct.cumsum(), taken.cumsum())
    return float(100 * precision @ found / sum(len(image.true_boxes) for image in images))


def ap50(images: Sequence[Overlaps]) -> float:
    """Return COCO's 101-point average precision, with no limit on an image's predictions."""
    _, hits = _ranked_hits(images)
    recall = hits / sum(image.true_count for image in images)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls never reached
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[np.searchsorted(recall, np.linspace(0, 1, 101))].mean())


def precision_recall_f1(images: Sequence[Overlaps], min_score: float) -> tuple[float, float, float]:
    """Score the predictions of at least `min_score`. Precision is 0 if there are none."""
    scores, hits = _ranked_hits(images)
    taken, true = int((scores >= min_score).sum()), sum(image.true_count for image in images)
    correct = 100 * int(hits[:taken].max(initial=0))
    return correct / max(taken, 1), correct / true, 2 * correct / (taken + true)


def best_f1(images: Sequence[Overlaps]) -> float:
    """Return the highest F1 that any one threshold on the scores gives."""
    scores, hits = _ranked_hits(images)
    f1 = 200 * hits / (np.arange(1, len(hits) + 1) + sum(image.true_count for image in images))
    return float(f1[np.diff(scores, append=-np.inf) < 0].max(initial=0))  # ties stay together


def named_f1(images: Sequence[BoxComparison], min_score: float) -> float:
    """Return the F1 of the boxes of at least `min_score`, where a hit also needs the right class.

    Each category is named, as a user would, for the commonest class among its boxes. It is dropped
    if they are more often nothing than that class, and so are the uncategorised.
    """
    votes: defaultdict[Hashable, Counter[str | None]] = defaultdict(Counter)
    for image in images:
        matches = image.overlaps.match()
        for row in np.flatnonzero((image.scores >= min_score) & (matches != IGNORED)).tolist():
            true = image.classes[matches[row]] if matches[row] >= 0 else None
            votes[image.categories[row]][true] += 1
    votes.pop(None, None)
    names = {
        category: min(counts, key=lambda name: (-counts[name], name is None, name))
        for category, counts in votes.items()
    }
    correct = taken = 0
    for image in images:
        named = np.array([names.get(category) for category in image.categories], object)
        rows, columns = image.overlaps.hits.T
        matches = image.overlaps.match(named[rows] == np.array(image.classes, object)[columns])
        kept = matches[(image.scores >= min_score) & np.not_equal(named, np.array(None))]
        correct, taken = correct + int((kept >= 0).sum()), taken + int((kept != IGNORED).sum())
    return 200 * correct / (taken + sum(len(image.true_boxes) for image in images))


def recall_by_class(images: Sequence[BoxComparison]) -> dict[str, float]:
    """Return the share of each class's true boxes that any predicted box hits."""
    true = Counter(name for image in images for name in image.classes)
    found = Counter(i.classes[column] for i in images for column in set(i.overlaps.hits[:, 1]))
    return {name: 100 * found[name] / true[name] for name in sorted(true)}


def purity(labels: Iterable[tuple[Hashable, str]]) -> float:
    """Return the share of (category, class) pairs whose class is their category's commonest."""
    members: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    for category, name in labels:
        members[category][name] += 1
    commonest = sum(max(counts.values()) for counts in members.values())
    return 100 * commonest / sum(counts.total() for counts in members.values())


def _ranked_hits(images: Sequence[Overlaps]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the scores that count, falling, and the true positives down to each.

    Equal scores rank in the order of `images`.
    """
    scores = np.concatenate([image.scores for image in images])
    matches = np.concatenate([image.match() for image in images])
    order = np.argsort(-scores, kind="stable")
    order = order[matches[order] != IGNORED]
    return scores[order], (matches[order] >= 0).cumsum()


def _divide_or_zero(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0))
