"""Decides without labels whether to try self-training, and how much of its result to keep."""

from collections.abc import Sequence

import numpy as np

from findling.stages.boxes import pairwise_iou
from findling.stages.lod.head.decoding import decode_proposals, matrix_nms, wholeness
from findling.stages.lod.head.model import Head
from findling.stages.lod.training.sample import (
    SURE,
    ScoredTile,
    typical_score,
)

MIN_OBJECTS = 40
"""Pseudo-labels in the sample."""
STEPS = (1, 0.5)
"""Shares of the way from the first head's weights to the tuned ones, tried in this order."""
MIN_AGREEMENT = 0.775
MIN_CONFIDENCE, SAME_BOX = 0.01, 0.5


def has_enough_objects(tiles: Sequence[ScoredTile]) -> bool:
    threshold = SURE * typical_score(tiles)
    return sum(int((tile.scores > threshold).sum()) for tile in tiles) >= MIN_OBJECTS


def safe_step(start: Head, tuned: Head, tiles: Sequence[ScoredTile]) -> tuple[float, float]:
    """Return the first of `STEPS` whose head agrees with the sample, or else 0; and its agreement.

    Where the pseudo-labels are of one clear kind, tuning sharpens the same detections. Where they
    hold clutter it finds more clutter, and its detections no longer match those it was taught.
    """
    for step in STEPS:
        value = agreement(interpolate(start, tuned, step), tiles)
        if value >= MIN_AGREEMENT:
            return step, value
    return 0, value


def interpolate(start: Head, tuned: Head, step: float) -> Head:
    """Mix two heads' weights, as in WiSE-FT (Wortsman et al., 2022).

    The result is rounded to float16, so that it predicts the same before and after it is saved.
    """
    tensors = {
        name: ((1 - step) * values + step * tuned.tensors[name]).astype(np.float16)
        for name, values in start.tensors.items()
    }
    return Head(start.backbone, {name: each.astype(np.float32) for name, each in tensors.items()})


def agreement(head: Head, tiles: Sequence[ScoredTile]) -> float:
    """Return the cosine of the sample's scores and the head's confidences, from 0 to 1.

    Boxes are paired if each is the other's best match. One with no partner counts against 0.
    """
    product = own_squares = sample_squares = 0.0
    for tile in tiles:
        found = matrix_nms(decode_proposals(head.predict(tile.features)), MIN_CONFIDENCE)
        confidence = np.array([each.confidence * wholeness(each.soft_mask) for each in found])
        own_squares += float(confidence @ confidence)
        sample_squares += float(tile.scores @ tile.scores)
        if found and tile.objects:
            iou = pairwise_iou(tile.boxes, np.stack([each.box for each in found]))
            best = iou.argmax(axis=1)
            paired = (iou.max(axis=1) > SAME_BOX) & (iou.argmax(axis=0)[best] == range(len(best)))
            product += float(tile.scores[paired] @ confidence[best[paired]])
    return float(product / max(np.sqrt(own_squares * sample_squares), 1e-30))
