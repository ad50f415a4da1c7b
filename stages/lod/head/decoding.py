"""Decodes the head's per-patch predictions into soft masks, and refines them by colour edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from scipy import ndimage

from findling.stages.boxes import pairwise_iou
from findling.stages.kernels.lod.edges import REACH, weigh_colours
from findling.stages.kernels.lod.regions import group_boxes
from findling.stages.lod.head.model import Prediction
from findling.stages.lod.head.network import CODE, Floats, centres, sigmoid
from findling.storage_schemas.schemas.encodings import Mask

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

CLEAR_DIFFERENCE = np.array([15, 7.5, 7.5], np.float32)
"""In brightness, and in each of the two colour bands."""
PATCHES_REACHED = 1.4
DEPTH = 5
WIDENING = 0.4
"""A mask loses thin parts, which the head's own box often holds."""
TOUCHING = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
SPECK = 0.15
"""A piece of a mask is dropped if it is less than this share of the largest."""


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


def decode_proposals(patches: Prediction) -> list[Proposal]:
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
    soft_masks = _soft_masks(patches, shares, boxes, agreement)
    cover = soft_masks.mean(axis=2)
    areas = cover.sum(axis=1) + 1e-6
    confidence = votes.max(axis=1) * np.sqrt(np.minimum(votes.sum(axis=1) / areas, 1))
    confidence *= (cover * agreement).sum(axis=1) / areas * (areas / len(groups)) ** AREA_POWER
    fine = soft_masks.reshape(-1, rows, columns, 2, 2).transpose(0, 1, 3, 2, 4)
    fine = fine.reshape(-1, 2 * rows, 2 * columns)
    sides = np.array([columns, rows] * 2, np.float32)
    return list(map(Proposal, boxes / sides, fine, confidence.tolist()))


def _soft_masks(patches: Prediction, shares: Floats, boxes: Floats, agreement: Floats) -> Floats:
    """Return (group, patch, quarter of the patch)."""
    x, y = centres(*patches.grid).T
    x0, y0, x1, y1 = boxes.T[..., None]
    outside = np.maximum(np.maximum(x0 - x, x - x1), np.maximum(y0 - y, y - y1)).clip(0)
    side = np.sqrt((x1 - x0) * (y1 - y0))
    outside /= np.maximum(side / SMALL, 1)
    by_patch = (shares @ patches.box_weight)[:, None] * (agreement - 0.5)
    by_patch += (shares @ patches.bias)[:, None] - OUTSIDE_PENALTY * np.log1p(outside)
    by_patch -= CAUTION * ((LARGE - side) / (LARGE - SMALL)).clip(0, 1)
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


@dataclass(frozen=True)
class InstanceMask:
    box: Floats
    """In shares of the picture's sides."""
    mask: Mask
    """Over the box."""


class MaskRefiner:
    """A picture's colours, at the resolution that its masks will have."""

    def __init__(self, picture: Image.Image, patches: int) -> None:
        self.size = picture.size
        bands = np.stack([np.asarray(band) for band in picture.convert("YCbCr").split()])
        self._colours = bands / CLEAR_DIFFERENCE[:, None, None]
        side = (picture.width * picture.height / patches) ** 0.5
        self._step = max(round(side * PATCHES_REACHED / REACH), 1)

    def refine(self, soft_mask: Floats, predicted_box: Floats) -> InstanceMask | None:
        """`soft_mask` covers the whole picture. Return None if no part of it is over a half.

        The box is the mask's, widened part of the way where the head's `predicted_box` is wider.
        """
        ys, xs = np.nonzero(soft_mask > 0.4)
        if not len(ys):
            return None
        (rows, columns), (width, height) = soft_mask.shape, self.size
        x0, x1 = _around(int(xs.min()), int(xs.max()), columns, width)
        y0, y1 = _around(int(ys[0]), int(ys[-1]), rows, height)
        window = np.multiply([x0, y0, x1, y1], [columns, rows] * 2) / (self.size * 2)
        # Deep inside, a change of colour is an eye or a window, and no edge.
        soft_mask = np.maximum(soft_mask, ndimage.minimum_filter(soft_mask > 0.5, DEPTH))
        soft = resized(soft_mask, (x1 - x0, y1 - y0), window.tolist()).copy()
        colours = self._colours[:, y0:y1, x0:x1].copy()
        weighed = weigh_colours(colours, soft, self._step)
        mask = ndimage.uniform_filter(weighed, self._step // 4 * 2 + 1) > 0.5
        labels, count = ndimage.label(mask, TOUCHING)
        if not count:
            return None
        if count > 1:
            sizes = np.bincount(labels[mask])
            mask = (sizes >= SPECK * sizes.max())[labels]
        ys, xs = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        left, top, right, bottom = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
        box = np.array([x0 + left, y0 + top, x0 + right, y0 + bottom]) / (self.size * 2)
        tight = InstanceMask(box.astype(np.float32), mask[top:bottom, left:right])
        return self._widened(tight, predicted_box)

    def _widened(self, tight: InstanceMask, predicted_box: Floats) -> InstanceMask:
        outwards = np.array(self.size * 2) * [-1, -1, 1, 1]
        growth = np.rint(WIDENING * (predicted_box - tight.box) * outwards).clip(0).astype(int)
        (left, top, right, bottom), (rows, columns) = growth, tight.mask.shape
        mask = np.zeros((top + rows + bottom, left + columns + right), bool)
        mask[top : top + rows, left : left + columns] = tight.mask
        return InstanceMask((tight.box + growth / outwards).astype(np.float32), mask)


def _around(first: int, last: int, patches: int, pixels: int) -> tuple[int, int]:
    """Return the pixels of a run of patches, and of two more at each end."""
    return max((first - 2) * pixels // patches, 0), min(-(-(last + 3) * pixels // patches), pixels)
