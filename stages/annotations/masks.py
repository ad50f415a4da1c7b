"""Converts masks of any format to COCO's run-length encoding (RLE), and computes mask IoU."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from findling.storage_schemas.schemas.encodings import Mask
from findling.storage_schemas.schemas.spec import Array

MAX_PIXELS = 1 << 29
TOLERANCE, TOLERANCE_PIXELS = 0.01, 2
"""How far an exported polygon can lie from its mask: a share of its diagonal, plus pixels."""

Rle = dict[str, Any]
LazyMask = Callable[[int, int], Rle]
"""Draws a mask on an image of this width and height. Most masks never need to be drawn."""


@dataclass(frozen=True)
class Masks:
    """Those of one image. Only a prediction may lack its own."""

    objects: Sequence[LazyMask | None]
    crowds: Sequence[LazyMask] = ()
    valid: LazyMask | None = None
    """The pixels that are scored. Only a PNG of masks has them, and its objects have no classes."""

    def iou(self, masks: Sequence[LazyMask], size: tuple[int, int]) -> tuple[Array, Array]:
        """Return the (predicted, true) IoU, and each prediction's share inside each crowd."""
        if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
            raise ValueError(f"its size is not from 1 to {MAX_PIXELS:,} pixels")
        found, true, crowds = (
            [draw(*size) for draw in each if draw] for each in (masks, self.objects, self.crowds)
        )
        if self.valid:
            valid = self.valid(*size)
            found = [coco_mask.merge([each, valid], intersect=True) for each in found]
        is_crowd = [False] * len(true) + [True] * len(crowds)
        ratios = np.reshape(
            coco_mask.iou(found, true + crowds, is_crowd), (len(found), len(is_crowd))
        )
        return ratios[:, : len(true)], ratios[:, len(true) :]


def mask_from_pixels(mask: Mask) -> LazyMask:
    rle, mask_size = encode_rle(mask), mask.shape[::-1]
    return lambda *size: rle if size == mask_size else _from_rle(rle, *size)


def mask_from_box(box: Sequence[float]) -> LazyMask:
    x0, y0, x1, y1 = box
    return partial(_from_polygons, [np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)])


def mask_from_coco(segmentation: object, exact: object = None) -> LazyMask | None:
    """Read a COCO `segmentation`, polygons or RLE. Drawing a malformed one raises a `ValueError`.

    `exact` is the RLE that an export wrote beside the polygons. It is used unless they were edited.
    """
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return partial(_from_rle, segmentation)
    try:
        parts: Any = segmentation
        parts = parts if isinstance(parts[0], list) else [parts]  # some tools leave out a level
        drawn = partial(_from_polygons, [np.array(part, float).reshape(-1, 2) for part in parts])
    except (TypeError, ValueError, OverflowError):
        return partial(_from_rle, {})
    return partial(_exact_unless_edited, exact, drawn) if isinstance(exact, dict) else drawn


def _exact_unless_edited(exact: Rle, polygons: LazyMask, width: int, height: int) -> Rle:
    """Return the exact mask, unless the polygons differ by more than the tolerance and holes."""
    from scipy import ndimage

    both = [_from_rle(exact, width, height), polygons(width, height)]
    x, y, across, down = map(int, coco_mask.toBbox(coco_mask.merge(both)))
    mask, drawn = (coco_mask.decode(each)[y : y + down, x : x + across] > 0 for each in both)
    side = 2 * round(TOLERANCE_PIXELS + TOLERANCE * math.hypot(across, down)) + 1
    near_mask, near_drawn = (ndimage.maximum_filter(each, side) for each in (mask, drawn))
    corrected = (mask > near_drawn).any() or (drawn > ndimage.binary_fill_holes(near_mask)).any()
    return both[1] if corrected else both[0]


def encode_rle(mask: Mask) -> Rle:
    return dict(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def _from_polygons(parts: Sequence[Array], width: int, height: int) -> Rle:
    size = np.array([width, height])
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError("a polygon has a corner that is not a number")
    # Drawing takes memory in proportion to a polygon's perimeter.
    near = [part.clip(-size, 2 * size).ravel().tolist() for part in parts if len(part) > 2]
    if not near:
        return encode_rle(np.zeros((height, width), bool))
    return dict(coco_mask.merge(coco_mask.frPyObjects(near, height, width)))


def _from_rle(rle: Rle, width: int, height: int) -> Rle:
    """A mask of another size is compared as it is, from the top left corner, as boxes are."""
    mask = _decode_rle(rle)[:height, :width]
    return encode_rle(np.pad(mask, [(0, height - mask.shape[0]), (0, width - mask.shape[1])]))


def _decode_rle(rle: Rle) -> Mask:
    """Decode an RLE, checking that its runs fill its size, which pycocotools does not do."""
    try:
        (height, width), counts = map(int, rle["size"]), rle["counts"]
        lengths = (
            [int(str(n)) for n in counts] if isinstance(counts, list) else _parse_counts(counts)
        )
        if min(height, width) < 1 or not sum(lengths) == height * width <= MAX_PIXELS:
            raise ValueError
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise ValueError(
            "a `segmentation` or `mask_rle` is not polygons, or runs that fill its size"
        ) from None


def _parse_counts(counts: str | bytes) -> list[int]:
    """Parse COCO's compressed run lengths: signed numbers, in five bits to a character.

    From the fourth on, each is the difference from the length two before it.
    """
    lengths: list[int] = []
    text = counts.encode() if isinstance(counts, str) else counts
    for digits in re.findall(rb"[P-o]{0,6}[0-O]", text):
        value = sum(((digit - 48) & 31) << 5 * place for place, digit in enumerate(digits))
        value -= ((digits[-1] - 48) & 16) << 5 * len(digits) - 4
        lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
    return lengths
