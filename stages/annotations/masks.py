"""Masks from any source as COCO's run lengths, and how far they overlap."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from findling.pipeline.evaluation.metrics import Overlaps
from findling.pipeline.snapshot.objects import FoundObject
from findling.storage_schemas.schemas.encodings import Mask

MAX_PIXELS = 1 << 29
STRAYING, STRAYING_PIXELS = 0.01, 2
"""How far exported polygons can lie from their mask: a share of its diagonal, plus pixels."""

RunLengths = dict[str, Any]
Shape = Callable[[int, int], RunLengths]
"""Draws a mask on a picture of this width and height. Most are never needed, so they wait."""


@dataclass(frozen=True)
class TrueMasks:
    size: tuple[int, int]
    objects: Sequence[Shape]
    crowds: Sequence[Shape] = ()
    judged: Shape | None = None
    """The pixels that count, if not all do."""

    def compare(self, shapes: Sequence[Shape], scores: NDArray[np.float64]) -> Overlaps:
        found, true, crowds = (
            [draw(*self.size) for draw in each] for each in (shapes, self.objects, self.crowds)
        )
        if self.judged:
            judged = self.judged(*self.size)
            found = [coco_mask.merge([each, judged], intersect=True) for each in found]
        is_crowd = [False] * len(true) + [True] * len(crowds)
        ratios = np.reshape(
            coco_mask.iou(found, true + crowds, is_crowd), (len(found), len(is_crowd))
        )
        return Overlaps(scores, ratios[:, : len(true)], ratios[:, len(true) :])


def pixel_shape(mask: Mask) -> Shape:
    return partial(_from_runs, _encoded(mask))


def found_shape(found: FoundObject) -> Shape | None:
    if found.box_mask is None:
        return None
    bare = replace(found, embedding=np.zeros(0, np.float32), box_mask=None)  # a store has millions
    return partial(_from_box_mask, bare, _encoded(found.box_mask))


def box_shape(box: Sequence[float]) -> Shape:
    x0, y0, x1, y1 = box
    return partial(_from_polygons, [np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)])


def coco_shape(segmentation: object, exact: object = None) -> Shape | None:
    """Return COCO's polygons or run lengths. If they are malformed, drawing is a `ValueError`.

    The run lengths `exact` stand in for polygons that still follow them.
    """
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return partial(_from_runs, segmentation)
    try:
        parts: Any = segmentation
        parts = parts if isinstance(parts[0], list) else [parts]  # some tools leave out a level
        drawn = partial(_from_polygons, [np.array(part, float).reshape(-1, 2) for part in parts])
    except (TypeError, ValueError, OverflowError):
        return partial(_from_runs, {})
    return partial(_unless_corrected, exact, drawn) if isinstance(exact, dict) else drawn


def _unless_corrected(exact: RunLengths, polygons: Shape, width: int, height: int) -> RunLengths:
    """Return the exact mask, unless the polygons differ by more than straying and lost holes."""
    from scipy import ndimage

    both = [_from_runs(exact, width, height), polygons(width, height)]
    x, y, across, down = map(int, coco_mask.toBbox(coco_mask.merge(both)))
    mask, drawn = (coco_mask.decode(each)[y : y + down, x : x + across] > 0 for each in both)
    side = 2 * round(STRAYING_PIXELS + STRAYING * math.hypot(across, down)) + 1
    near_mask, near_drawn = (ndimage.maximum_filter(each, side) for each in (mask, drawn))
    corrected = (mask > near_drawn).any() or (drawn > ndimage.binary_fill_holes(near_mask)).any()
    return both[1] if corrected else both[0]


def _encoded(mask: Mask) -> RunLengths:
    return dict(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def _from_box_mask(found: FoundObject, runs: RunLengths, width: int, height: int) -> RunLengths:
    found = replace(found, box_mask=coco_mask.decode(runs) > 0)
    right, bottom = max(width, round(found.box[2])), max(height, round(found.box[3]))
    return _encoded(found.mask(right, bottom)[:height, :width])


def _from_polygons(parts: Sequence[NDArray[np.float64]], width: int, height: int) -> RunLengths:
    size = np.array([width, height])
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError("a polygon has a corner that is not a number")
    # Drawing takes memory in step with a polygon's length.
    near = [part.clip(-size, 2 * size).ravel().tolist() for part in parts if len(part) > 2]
    if not near:
        return _encoded(np.zeros((height, width), bool))
    return dict(coco_mask.merge(coco_mask.frPyObjects(near, height, width)))


def _from_runs(runs: RunLengths, width: int, height: int) -> RunLengths:
    """A mask of another size is compared as it is, from the top left corner, as boxes are."""
    mask = _decoded(runs)[:height, :width]
    return _encoded(np.pad(mask, [(0, height - mask.shape[0]), (0, width - mask.shape[1])]))


def _decoded(runs: RunLengths) -> Mask:
    """Not by pycocotools, which trusts that the runs fill the size."""
    try:
        (height, width), counts = map(int, runs["size"]), runs["counts"]
        lengths = [int(str(n)) for n in counts] if isinstance(counts, list) else _expanded(counts)
        if min(height, width) < 1 or not sum(lengths) == height * width <= MAX_PIXELS:
            raise ValueError
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise ValueError(
            "a `segmentation` or `mask_rle` is not polygons, or runs that fill its size"
        ) from None


def _expanded(counts: str | bytes) -> list[int]:
    """Each number is signed, in five bits a character; from the fourth on, it is a difference."""
    lengths: list[int] = []
    text = counts.encode() if isinstance(counts, str) else counts
    for digits in re.findall(rb"[P-o]{0,6}[0-O]", text):
        value = sum(((digit - 48) & 31) << 5 * place for place, digit in enumerate(digits))
        value -= ((digits[-1] - 48) & 16) << 5 * len(digits) - 4
        lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
    return lengths
