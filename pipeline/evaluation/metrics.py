"""Detection metrics, in percent. A hit is an IoU of at least 0.5."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from findling.pipeline.snapshot.objects import UNCATEGORISED, category_name
from findling.stages.annotations.records import LabelledImage
from findling.stages.average_precision import IGNORED, MIN_IOU, Overlaps, ap50, ranked_hits
from findling.stages.boxes import Boxes, pairwise_iou

UNNAMED = ("", category_name(UNCATEGORISED))
ODAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))


@dataclass(frozen=True, eq=False)
class Pair:
    """One image's predictions beside its truth."""

    predicted: LabelledImage
    true: LabelledImage
    size: tuple[int, int] | None = None
    """Of the picture that the true boxes lie on."""

    @property
    def boxes(self) -> Boxes:
        return self.predicted.pixel_boxes()

    @property
    def true_boxes(self) -> Boxes:
        return self.true.pixel_boxes(self.size or (1, 1))

    @property
    def has_predicted_masks(self) -> bool:
        return self.predicted.masks is not None and any(self.predicted.masks.objects)

    @cached_property
    def overlaps(self) -> Overlaps:
        scores, crowds = self.predicted.scores, self.true.crowds
        return Overlaps.of_boxes(self.boxes, scores, self.true_boxes, crowds)


def corloc(images: Sequence[Pair]) -> float:
    """Return CorLoc, the share of all images whose best box hits a true box."""
    # The published figures round COCO's corners; its AP does not.
    true = (i.true_boxes.round() if i.true.coco_id else i.true_boxes for i in images)
    best = map(pairwise_iou, (image.boxes[:1] for image in images), true)
    return 100 * sum(bool((iou >= MIN_IOU).any()) for iou in best) / len(images)


def odap(images: Sequence[Overlaps], threshold: float) -> float:
    """Return odAP (Vo et al., 2021), an average precision that compares no scores across images.

    Point m of the curve takes the first m boxes of each image, for m up to the most true boxes in
    any image, and at least 5. A box is correct if it is the earliest to hit some true box.
    """
    depth = max(5, *(image.true_count for image in images))
    taken, correct, found = np.zeros((3, depth))
    for image in images:
        rows, columns = image.hits[(image.iou >= threshold) & (image.hits[:, 0] < depth)].T
        earliest = rows[np.unique(columns, return_index=True)[1]]
        taken[: len(image.scores)] += 1
        correct[np.unique(earliest)] += 1
        found += np.bincount(earliest, minlength=depth)
    precision = correct.cumsum() / np.maximum(taken.cumsum(), 1)
    return float(100 * precision @ found / sum(image.true_count for image in images))


def ap50_by_class(images: Sequence[Pair]) -> dict[str, float]:
    """Return each true class's AP50, from the boxes that have its name; empty if none has any."""
    by_class: dict[str, list[Overlaps]] = {name: [] for i in images for name in i.true.classes}
    spellings = {name.casefold(): name for name in by_class} | {name: name for name in by_class}
    for image in images:
        predicted, true = image.predicted, image.true
        named = [spellings.get(n) or spellings.get(n.casefold(), "") for n in predicted.classes]
        columns = [np.array(each, str) for each in (named, true.classes, true.crowd_classes)]
        for name in {*named, *true.classes} - {""}:
            rows, true_rows, crowd_rows = (column == name for column in columns)
            found = image.boxes[rows], predicted.scores[rows]
            truth = image.true_boxes[true_rows], true.crowds[crowd_rows]
            by_class[name].append(Overlaps.of_boxes(*found, *truth))
    if not any(len(each.scores) for overlaps in by_class.values() for each in overlaps):
        return {}
    return {name: ap50(by_class[name]) for name in sorted(by_class)}


def precision_recall_f1(images: Sequence[Overlaps], min_score: float) -> tuple[float, float, float]:
    """Score the predictions of at least `min_score`. Precision is 0 if there are none."""
    scores, hits = ranked_hits(images)
    taken, true = int((scores >= min_score).sum()), sum(image.true_count for image in images)
    correct = 100 * int(hits[:taken].max(initial=0))
    return correct / max(taken, 1), correct / true, 2 * correct / (taken + true)


def best_f1(images: Sequence[Overlaps]) -> float:
    """Return the highest F1 that any one threshold on the scores gives."""
    scores, hits = ranked_hits(images)
    f1 = 200 * hits / (np.arange(1, len(hits) + 1) + sum(image.true_count for image in images))
    return float(f1[np.diff(scores, append=-np.inf) < 0].max(initial=0))  # ties stay together


def named_f1(images: Sequence[Pair], min_score: float) -> float | None:
    """Return the F1 of the boxes of at least `min_score`, where a hit also needs the right class.

    Each category is named, as a user would, for the commonest class among its boxes. It is dropped
    if they are more often nothing than that class, and so are the uncategorised.
    """
    if all(category in UNNAMED for image in images for category in image.predicted.classes):
        return None
    votes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for image in images:
        matches, found = image.overlaps.match(), image.predicted
        for row in np.flatnonzero((found.scores >= min_score) & (matches != IGNORED)):
            true = image.true.classes[matches[row]] if matches[row] >= 0 else ""
            votes[found.classes[row]][true] += 1
    names = {
        category: min(counts, key=lambda name: (-counts[name], not name, name))
        for category, counts in votes.items()
        if category not in UNNAMED
    }
    correct = taken = 0
    for image in images:
        named = np.array([names.get(category, "") for category in image.predicted.classes], str)
        rows, columns = image.overlaps.hits.T
        matches = image.overlaps.match(named[rows] == np.array(image.true.classes, str)[columns])
        kept = matches[(image.predicted.scores >= min_score) & (named != "")]
        correct, taken = correct + int((kept >= 0).sum()), taken + int((kept != IGNORED).sum())
    return 200 * correct / (taken + sum(len(image.true.classes) for image in images))


def recall_by_class(images: Sequence[Pair]) -> dict[str, float]:
    """Return the share of each class's true boxes that any predicted box hits."""
    true = Counter(name for image in images for name in image.true.classes)
    found = Counter(i.true.classes[at] for i in images for at in set(i.overlaps.hits[:, 1]))
    return {name: 100 * found[name] / true[name] for name in sorted(true)}


def purity(labels: Iterable[tuple[Hashable, str]]) -> float:
    """Return the share of (category, class) pairs whose class is their category's commonest."""
    members: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    for category, name in labels:
        members[category][name] += 1
    commonest = sum(max(counts.values()) for counts in members.values())
    return 100 * commonest / sum(counts.total() for counts in members.values())
