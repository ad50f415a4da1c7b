"""Merges the candidates of a picture's tiles and levels into one candidate for each object.

This is non-maximum suppression (NMS) with box voting (Gidaris and Komodakis 2015), followed by a
decay of parts and groups in the manner of matrix NMS (Wang et al. 2020).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from findling.stages.instances import Instances
from findling.stages.lod.detector import MIN_CONFIDENCE
from findling.stages.lod.tiles import PANE_OVERLAP, Size, Window, is_cut
from findling.storage_schemas.schemas.encodings import l2_normalise

SAME_OBJECT_IOU = 0.45
GROWTH = 0.03
"""Merged boxes grow by this share, since a close view's masks lose an object's thin ends."""
PART_DECAY, GROUP_DECAY = 0.8, 0.5
CUT_PANE_SHARE = 0.3
"""What is left of a confidence where a pane cuts the candidate. A tile's cut leaves nothing, since
the level above sees the whole object."""


def without_cut(found: Instances, window: Window, size: Size, level: int) -> Instances:
    # The next pane sees more of a piece that is shorter than the two panes' overlap.
    along = int(size[1] > size[0])
    lengths = found.boxes[:, along + 2] - found.boxes[:, along]
    is_long = lengths > 0.9 * PANE_OVERLAP * (window[along + 2] - window[along])
    share = np.where(is_cut(found.boxes, window, size), 0 if level else CUT_PANE_SHARE * is_long, 1)
    return _confident(replace(found, scores=(found.scores * share).astype(np.float32)))


def merge(levels: Sequence[Instances], size: Size) -> Instances:
    """Return one candidate for each object, best first, given each level's candidates.

    It has the mask of its most confident view. Levels that agree add to its confidence.
    """
    from findling.stages.kernels.lod.regions import containment, group_boxes

    found = Instances.concatenate(levels)
    if not len(found):
        return found
    level = np.repeat(np.arange(len(levels)), [len(each) for each in levels])
    order = np.argsort(-found.scores, kind="stable")
    groups = group_boxes(found.boxes, order, SAME_OBJECT_IOU, len(found))
    leaders = order[np.unique(groups[order], return_index=True)[1]]
    by_level = np.zeros((len(leaders), len(levels)), np.float32)
    np.maximum.at(by_level, (groups, level), found.scores)
    confidences = np.linalg.norm(by_level, axis=1)

    shares = (found.scores / np.bincount(groups, found.scores)[groups])[:, None]
    votes = np.zeros((len(leaders), 4 + found.embeddings.shape[1]))
    np.add.at(votes, groups, shares * np.hstack([found.boxes, found.embeddings]))
    reach = (votes[:, 2:4] - votes[:, :2]) * GROWTH / 2
    boxes = (votes[:, :4] + np.hstack([-reach, reach])).clip(0, size * 2).astype(np.float32)

    within, around = containment(boxes, confidences)
    confidences *= (1 - PART_DECAY * within**2) * (1 - GROUP_DECAY * around**2)
    tokens = l2_normalise(votes[:, 4:])
    return _confident(Instances(boxes, confidences, found[leaders].masks, tokens))


def _confident(found: Instances) -> Instances:
    return found[found.scores >= MIN_CONFIDENCE].best_first()
