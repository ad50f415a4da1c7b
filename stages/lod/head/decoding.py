"""Decodes the head's per-patch predictions into instance proposals with soft masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from findling.stages.boxes import pairwise_iou
from findling.stages.kernels.lod.regions import group_boxes
from findling.stages.lod.head.layers import Floats, sigmoid
from findling.stages.lod.head.model import Prediction
from findling.stages.lod.head.network import CODE, centres

MAX_PROPOSALS = 100
"""In one view. An image that has more objects needs tiles."""
SAME_BOX_IOU = 0.65
"""Patches whose boxes overlap by more than this vote for one object."""
MIN_VOTE = 0.03
OUTSIDE_PENALTY = 8
CAUTION = 0.7
"""Taken from a small mask's logits: a stray patch spoils its box more than a missing one does."""
SMALL, LARGE = 4, 10
"""Sides, in patches. The larger an object, the further the head's box may fall short of it."""
AREA_POWER = 0.1
SLIVER_DECAY, SLIVER_POWER = 0.4, 10
PART_DECAY = 0.8


@dataclass(frozen=True)
class Proposal:
    """An object before its mask is refined."""

    box: Floats
    """x0, y0, x1, y1 as its patches predict them, in shares of the picture's sides."""
    soft_mask: Floats
    """(2 × rows, 2 × columns): probabilities over the whole picture."""
    confidence: float

    def mirrored(self) -> "Proposal":
        x0, y0, x1, y1 = self.box
        box = np.array([1 - x1, y0, 1 - x0, y1], np.float32)
        return Proposal(box, self.soft_mask[:, ::-1].copy(), self.confidence)


def decode_proposals(patches: Prediction, caution: float = CAUTION) -> list[Proposal]:
    """Group the patches that predict the same box, and return a proposal for each group.

    Its confidence is its best patch's, lowered as far as its votes fail to fill its mask, and as
    the patches in that mask disagree with its box.
    """
    rows, columns = patches.grid
    order = np.argsort(-patches.confidence, kind="stable")
    order = order[patches.confidence[order] >= MIN_VOTE]
    if not len(order):
        return []
    groups = group_boxes(patches.boxes, order, SAME_BOX_IOU, MAX_PROPOSALS)
    votes = (groups == np.arange(groups.max() + 1)[:, None]) * patches.confidence
    shares = votes**2 / (votes**2).sum(axis=1, keepdims=True)
    boxes = shares @ patches.boxes
    agreement = pairwise_iou(boxes, patches.boxes)
    soft_masks = _soft_masks(patches, shares, boxes, agreement, caution)
    cover = soft_masks.mean(axis=2)
    areas = cover.sum(axis=1) + 1e-6
    confidence = votes.max(axis=1) * np.sqrt(np.minimum(votes.sum(axis=1) / areas, 1))
    confidence *= (cover * agreement).sum(axis=1) / areas * (areas / len(groups)) ** AREA_POWER
    fine = soft_masks.reshape(-1, rows, columns, 2, 2).transpose(0, 1, 3, 2, 4)
    fine = fine.reshape(-1, 2 * rows, 2 * columns)
    sides = np.array([columns, rows] * 2, np.float32)
    return list(map(Proposal, boxes / sides, fine, confidence.tolist()))


def _soft_masks(
    patches: Prediction, shares: Floats, boxes: Floats, agreement: Floats, caution: float
) -> Floats:
    """Return (group, patch, quarter of the patch)."""
    x, y = centres(*patches.grid).T
    x0, y0, x1, y1 = boxes.T[..., None]
    outside = np.maximum(np.maximum(x0 - x, x - x1), np.maximum(y0 - y, y - y1)).clip(0)
    side = np.sqrt((x1 - x0) * (y1 - y0))
    outside /= np.maximum(side / SMALL, 1)
    by_patch = (shares @ patches.box_weight)[:, None] * (agreement - 0.5)
    by_patch += (shares @ patches.bias)[:, None] - OUTSIDE_PENALTY * np.log1p(outside)
    by_patch -= caution * ((LARGE - side) / (LARGE - SMALL)).clip(0, 1)
    by_key = (shares @ patches.queries) @ patches.keys.reshape(-1, CODE).T / np.float32(CODE**0.5)
    return sigmoid(by_key.reshape(len(boxes), -1, 4) + by_patch[..., None])


def matrix_nms(proposals: Sequence[Proposal], min_confidence: float) -> list[Proposal]:
    """Decay the confidence of each proposal that repeats a better one or is part of it, and return
    the best first. This is non-maximum suppression in one step, after Wang et al. (2020).
    """
    ranked = [each for each in proposals if each.confidence >= min_confidence]
    ranked.sort(key=lambda each: -each.confidence)
    if not ranked:
        return []
    size = max(proposal.soft_mask.shape for proposal in ranked)[::-1]
    masks = np.stack([resized(proposal.soft_mask, size).ravel() for proposal in ranked])
    boxes = np.stack([proposal.box for proposal in ranked])
    shared = masks @ masks.T
    within = np.minimum(np.triu(shared, 1).max(axis=0) / (shared.diagonal() + 1e-6), 1)
    repeats = np.triu(pairwise_iou(boxes, boxes), 1).max(axis=0)
    decays = ((1 - PART_DECAY * within**2) * (1 - repeats**2)).tolist()
    decayed = [replace(p, confidence=p.confidence * d) for p, d in zip(ranked, decays, strict=True)]
    decayed.sort(key=lambda each: -each.confidence)
    return [each for each in decayed if each.confidence >= min_confidence][:MAX_PROPOSALS]


def wholeness(soft_mask: Floats) -> float:
    """Return 1, or less for a sliver that lies along the picture's border."""
    mask = soft_mask > 0.5
    rim = sum(map(np.count_nonzero, (mask[0], mask[-1], mask[:, 0], mask[:, -1])))
    contact = rim / max(int(np.count_nonzero(mask)), 1) ** 0.5
    return float(np.exp(-SLIVER_DECAY * contact * (1 - soft_mask.mean()) ** SLIVER_POWER))


def resized(values: Floats, size: tuple[int, ...], box: Sequence[float] | None = None) -> Floats:
    """Return a (row, column) map, or a box of it, at this width and height."""
    if box is None and values.shape[::-1] == size:
        return values
    window = None if box is None else (box[0], box[1], box[2], box[3])
    image = Image.fromarray(values).resize((size[0], size[1]), Image.Resampling.BILINEAR, window)
    return np.asarray(image)
