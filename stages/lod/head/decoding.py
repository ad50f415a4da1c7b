"""From the head's word on each cell to a picture's candidate objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from findling.stages.boxes import pairwise_iou
from findling.stages.kernels.lod.regions import group_boxes
from findling.stages.lod.head.network import CODE, Floats, Prediction, centres, sigmoid

MAX_CANDIDATES = 100
"""In one view."""
SAME_BOX = 0.65
"""Cells whose boxes overlap by more than this speak of one object."""
MIN_VOTE = 0.03
OUTSIDE_PENALTY = 8
CAUTION = 0.7
"""Taken from a small mask's logits: one stray cell spoils its box more than a missing one does."""
SMALL, LARGE = 4, 10
"""Sides, in cells. The larger an object, the further the head's box may fall short of it."""
AREA_POWER = 0.1
SLIVER_DOUBT, SLIVER_POWER = 0.4, 10
PART_DOUBT = 0.8


@dataclass(frozen=True)
class Candidate:
    box: Floats
    """As its cells predict it, in shares of the picture's sides."""
    soft_mask: Floats
    """A soft mask of the whole picture, at twice the grid."""
    confidence: float

    def mirrored(self) -> "Candidate":
        x0, y0, x1, y1 = self.box
        box = np.array([1 - x1, y0, 1 - x0, y1], np.float32)
        return Candidate(box, self.soft_mask[:, ::-1].copy(), self.confidence)


def gather(cells: Prediction, caution: float = CAUTION) -> list[Candidate]:
    """Group the cells that predict one box. A group is trusted as far as its best cell is, as
    its votes fill its mask, and as all the cells in that mask agree with its box.
    """
    rows, columns = cells.grid
    order = np.argsort(-cells.confidence, kind="stable")
    order = order[cells.confidence[order] >= MIN_VOTE]
    if not len(order):
        return []
    groups = group_boxes(cells.boxes, order, SAME_BOX, MAX_CANDIDATES)
    votes = (groups == np.arange(groups.max() + 1)[:, None]) * cells.confidence
    shares = votes**2 / (votes**2).sum(axis=1, keepdims=True)
    boxes = shares @ cells.boxes
    agreement = pairwise_iou(boxes, cells.boxes)
    soft_masks = _beliefs(cells, shares, boxes, agreement, caution)
    cover = soft_masks.mean(axis=2)
    areas = cover.sum(axis=1) + 1e-6
    confidence = votes.max(axis=1) * np.sqrt(np.minimum(votes.sum(axis=1) / areas, 1))
    confidence *= (cover * agreement).sum(axis=1) / areas * (areas / len(groups)) ** AREA_POWER
    fine = soft_masks.reshape(-1, rows, columns, 2, 2).transpose(0, 1, 3, 2, 4)
    fine = fine.reshape(-1, 2 * rows, 2 * columns)
    sides = np.array([columns, rows] * 2, np.float32)
    return list(map(Candidate, boxes / sides, fine, confidence.tolist()))


def _beliefs(
    cells: Prediction, shares: Floats, boxes: Floats, agreement: Floats, caution: float
) -> Floats:
    """Return (group, cell, quarter)."""
    x, y = centres(*cells.grid).T
    x0, y0, x1, y1 = boxes.T[..., None]
    outside = np.maximum(np.maximum(x0 - x, x - x1), np.maximum(y0 - y, y - y1)).clip(0)
    side = np.sqrt((x1 - x0) * (y1 - y0))
    outside /= np.maximum(side / SMALL, 1)
    by_cell = (shares @ cells.box_weight)[:, None] * (agreement - 0.5)
    by_cell += (shares @ cells.bias)[:, None] - OUTSIDE_PENALTY * np.log1p(outside)
    by_cell -= caution * ((LARGE - side) / (LARGE - SMALL)).clip(0, 1)
    by_key = (shares @ cells.queries) @ cells.keys.reshape(-1, CODE).T / np.float32(CODE**0.5)
    return sigmoid(by_key.reshape(len(boxes), -1, 4) + by_cell[..., None])


def matrix_nms(candidates: Sequence[Candidate], least: float) -> list[Candidate]:
    """Doubt each candidate that repeats a better one or is part of it, and return the best."""
    ranked = sorted(
        (c for c in candidates if c.confidence >= least), key=lambda each: -each.confidence
    )
    if not ranked:
        return []
    size = max(candidate.soft_mask.shape for candidate in ranked)[::-1]
    masks = np.stack([resized(candidate.soft_mask, size).ravel() for candidate in ranked])
    boxes = np.stack([candidate.box for candidate in ranked])
    shared = masks @ masks.T
    within = np.minimum(np.triu(shared, 1).max(axis=0) / (shared.diagonal() + 1e-6), 1)
    repeats = np.triu(pairwise_iou(boxes, boxes), 1).max(axis=0)
    doubted = [
        replace(candidate, confidence=candidate.confidence * float(factor))
        for candidate, factor in zip(
            ranked, (1 - PART_DOUBT * within**2) * (1 - repeats**2), strict=True
        )
    ]
    doubted.sort(key=lambda each: -each.confidence)
    return [candidate for candidate in doubted if candidate.confidence >= least][:MAX_CANDIDATES]


def wholeness(soft_mask: Floats) -> float:
    """Return 1, or less for a small piece that lies along the picture's border."""
    mask = soft_mask > 0.5
    rim = sum(map(np.count_nonzero, (mask[0], mask[-1], mask[:, 0], mask[:, -1])))
    contact = rim / max(int(np.count_nonzero(mask)), 1) ** 0.5
    return float(np.exp(-SLIVER_DOUBT * contact * (1 - soft_mask.mean()) ** SLIVER_POWER))


def resized(values: Floats, size: tuple[int, ...], box: Sequence[float] | None = None) -> Floats:
    """Return a map, or a box of it, at this width and height."""
    if box is None and values.shape[::-1] == size:
        return values
    window = None if box is None else (box[0], box[1], box[2], box[3])
    image = Image.fromarray(values).resize((size[0], size[1]), Image.Resampling.BILINEAR, window)
    return np.asarray(image)
