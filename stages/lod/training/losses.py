"""The head's losses on boxes, masks and confidence, each with its gradient.

Each is a weighted mean over a whole batch. The weights depend only on the targets, so they are
normalised first, and the pictures are then handled one at a time, whatever their shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.boxes import pairwise_iou
from findling.stages.lod.head.layers import Floats, sigmoid
from findling.stages.lod.head.network import CODE, Outputs, centres, decode_boxes
from findling.stages.lod.training.examples import Targets

MASKS = 24
"""Patches of each picture whose masks are judged in one step."""
CONFIDENCE_WEIGHT, CROSS_ENTROPY_WEIGHT = 2, 0.3
"""Beside the box loss and the masks' Dice loss, which weigh 1."""
OUTSIDE_PENALTY = 3
"""Milder than in prediction, so that a mask is still taught where its box falls short."""


@dataclass(frozen=True)
class LossWeights:
    """One picture's share of its batch's losses."""

    box: Floats
    """(patch,), as is `confidence`."""
    confidence: Floats
    mask: float
    mask_patches: NDArray[np.intp]


def weigh_batch(
    batch: Sequence[Targets], background_weight: float, random: np.random.Generator
) -> list[LossWeights]:
    """A background patch's confidence weighs `background_weight`, and an object's 1 on average."""
    total = sum(float(each.weights.sum()) for each in batch) + 1e-6
    on_objects = sum(int(np.count_nonzero(each.weights)) for each in batch)
    background = sum(int(np.count_nonzero(each.labels == 0)) for each in batch)
    confidence_total = on_objects + background_weight * background + 1e-6
    drawn = [_draw_patches(each, random) for each in batch]
    mask = 1 / max(sum(map(len, drawn)), 1)
    result = []
    for each, patches in zip(batch, drawn, strict=True):
        box = each.weights / np.float32(total)
        confidence = (box * on_objects + background_weight * (each.labels == 0)) / confidence_total
        result.append(LossWeights(box, confidence.astype(np.float32), mask, patches))
    return result


def total_loss(output: Floats, targets: Targets, weights: LossWeights) -> tuple[float, Floats]:
    """Return one picture's loss, and its gradient by the network's (patch, output).

    Only the box loss moves the boxes: the other two take them as given.
    """
    gradient = np.zeros_like(output)
    outputs, gradients = Outputs.of(output), Outputs.of(gradient)
    boxes, back_boxes = decode_boxes(outputs.log_distances, targets.grid)
    loss, of_boxes, iou = box_loss(boxes, targets.boxes, weights.box)
    gradients.log_distances[:] = back_boxes(of_boxes)

    # Confidence should say how well the patch's box fits.
    wanted = (targets.weights > 0) * ((iou - 0.3) / 0.55).clip(0, 1)
    logits, by_patch = outputs.confidence_logits, CONFIDENCE_WEIGHT * weights.confidence
    loss += float(by_patch @ _cross_entropy(logits, wanted))
    gradients.confidence_logits[:] = by_patch * (sigmoid(logits) - wanted)

    if len(weights.mask_patches):
        loss += _mask_loss(outputs, boxes, targets, weights, gradients)
    return loss, gradient


def box_loss(boxes: Floats, wanted: Floats, weights: Floats) -> tuple[float, Floats, Floats]:
    """Return the weighted sum of -log IoU of two (patch, 4), its gradient, and each IoU."""
    sides = boxes[:, 2:] - boxes[:, :2]
    common = np.minimum(boxes[:, 2:], wanted[:, 2:]) - np.maximum(boxes[:, :2], wanted[:, :2])
    common = common.clip(0)
    shared = common.prod(axis=1)
    union = sides.prod(axis=1) + (wanted[:, 2:] - wanted[:, :2]).prod(axis=1) - shared + 1e-6
    iou = shared / union

    # Moving a side outwards adds to the box's area, and to the shared area if it is the inner one.
    outwards = np.array([-1, -1, 1, 1], np.float32)
    is_inner = (outwards * (wanted - boxes) > 0) & (shared > 0)[:, None]
    of_shared, of_area = np.tile(common[:, ::-1], 2) * is_inner, np.tile(sides[:, ::-1], 2)
    of_iou = (of_shared - iou[:, None] * (of_area - of_shared)) / union[:, None]
    gradient = -(weights / (iou + 0.02))[:, None] * of_iou * outwards
    return -float(weights @ np.log(iou + 0.02)), gradient, iou


def _mask_loss(
    outputs: Outputs, boxes: Floats, targets: Targets, weights: LossWeights, gradients: Outputs
) -> float:
    """Dice loss and cross-entropy of the drawn patches' masks. It fills in their `gradients`."""
    chosen, repeats = np.unique(weights.mask_patches, return_counts=True)
    x, y = centres(*targets.grid).T
    x0, y0, x1, y1 = boxes[chosen].T[..., None]
    outside = np.maximum(np.maximum(x0 - x, x - x1), np.maximum(y0 - y, y - y1)).clip(0)
    agreement = pairwise_iou(boxes[chosen], boxes) - 0.5
    by_patch = outputs.box_weight[chosen, None] * agreement + outputs.bias[chosen, None]
    by_patch -= OUTSIDE_PENALTY * np.log1p(outside)
    queries, keys = outputs.queries[chosen] / CODE**0.5, outputs.keys.reshape(-1, CODE)
    logits = queries @ keys.T + by_patch.repeat(4, axis=1)

    wanted = (targets.quarter_labels == targets.labels[chosen, None]).astype(logits.dtype)
    masks = 0.5 + 0.5 * np.tanh(0.5 * logits)
    areas = wanted.sum(axis=1, keepdims=True)
    both = masks.sum(axis=1, keepdims=True) + areas + 1
    dice = (2 * (masks * wanted).sum(axis=1, keepdims=True) + 1) / both
    per_pixel = CROSS_ENTROPY_WEIGHT / (areas + 40)
    losses = 1 - dice + per_pixel * _cross_entropy(logits, wanted).sum(axis=1, keepdims=True)
    shares = (weights.mask * repeats[:, None]).astype(logits.dtype)

    of_logits = (dice - 2 * wanted) / both * masks * (1 - masks) + per_pixel * (masks - wanted)
    of_logits *= shares
    gradients.queries[chosen] = of_logits @ keys / CODE**0.5
    gradients.keys[:] = (of_logits.T @ queries).reshape(len(boxes), -1)
    gradients.bias[chosen] = of_logits.sum(axis=1)
    gradients.box_weight[chosen] = np.einsum("ij,ij->i", of_logits, agreement.repeat(4, axis=1))
    return float((shares * losses).sum())


def _draw_patches(targets: Targets, random: np.random.Generator) -> NDArray[np.intp]:
    if not targets.weights.any():
        return np.zeros(0, np.intp)
    chances = targets.weights.astype(np.float64)
    return random.choice(len(chances), MASKS, p=chances / chances.sum())


def _cross_entropy(logits: Floats, wanted: Floats) -> Floats:
    softplus = np.maximum(logits, 0) + np.log(1 + np.exp(-np.minimum(np.abs(logits), 30)))
    return np.asarray(softplus - logits * wanted)
