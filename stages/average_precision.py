"""Matches predictions with true objects as COCO does, and computes average precision (AP)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import areas, pairwise_intersection, pairwise_iou
from findling.storage_schemas.schemas.spec import Array

MIN_IOU = 0.5
WRONG, IGNORED = -1, -2


@dataclass(frozen=True, eq=False)
class Overlaps:
    """The hits among one image's boxes or masks, and its true ones.

    Only hits are kept, since the whole IoU matrix of a crowded image takes megabytes.
    """

    scores: Array
    true_count: int
    hits: NDArray[np.intp]
    """(hit, 2): a prediction and a true object. By falling score, then by falling IoU."""
    iou: Array
    """Of each hit."""
    in_crowd: Array
    """Whether half of each prediction's area lies inside a crowd."""

    @classmethod
    def of(cls, scores: Array, iou: Array, inside: Array) -> "Overlaps":
        """Take (predicted, true) IoU, and the (predicted, crowd) shares of area inside crowds."""
        rows, columns = np.nonzero(iou >= MIN_IOU)
        # Of equal overlaps the last wins, as in COCO.
        order = np.lexsort((-columns, -iou[rows, columns], rows, -scores[rows]))
        hits = np.column_stack([rows, columns])[order]
        in_crowd = np.asarray((inside >= MIN_IOU).any(axis=1))
        return cls(scores, iou.shape[1], hits, iou[rows, columns][order], in_crowd)

    @classmethod
    def of_boxes(
        cls, boxes: Array, scores: Array, true_boxes: Array, crowds: Array | None = None
    ) -> "Overlaps":
        """Take (n, 4) predicted boxes in any order, their (n,) scores, and (m, 4) true boxes."""
        shared = pairwise_intersection(boxes, true_boxes[:0] if crowds is None else crowds)
        inside = shared / np.maximum(areas(boxes), 1e-9)[:, None]
        return cls.of(scores, pairwise_iou(boxes, true_boxes), inside)

    def match(self, allowed: Array | None = None) -> NDArray[np.intp]:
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


def ap50(images: Sequence[Overlaps]) -> float:
    """Return COCO's 101-point AP of one class, in percent. The images must hold a true object."""
    _, hits = ranked_hits(images)
    recall = hits / sum(image.true_count for image in images)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls never reached
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[np.searchsorted(recall, np.linspace(0, 1, 101))].mean())


def ranked_hits(images: Sequence[Overlaps]) -> tuple[Array, Array]:
    """Return the scores that count, falling, and the true positives down to each.

    Equal scores rank in the order of `images`.
    """
    scores = np.concatenate([image.scores for image in images])
    matches = np.concatenate([image.match() for image in images])
    order = np.argsort(-scores, kind="stable")
    order = order[matches[order] != IGNORED]
    return scores[order], (matches[order] >= 0).cumsum()
