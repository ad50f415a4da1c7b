"""Turns predicted masks into a label map to train on, and into cut-outs for copy-paste."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.stages.lod.head.layers import Floats
from findling.stages.lod.head.refining import InstanceMask
from findling.stages.lod.training.examples import IGNORE_LABEL, PATCH
from findling.storage_schemas.schemas.encodings import l2_normalise

Mask = NDArray[np.bool_]

MAX_LABELS = 150
"""In one picture, which leaves labels for the objects that are pasted on it."""
MAX_SHARED = 0.3
"""An object is ignored if more than this share of it belongs to better ones."""
MIN_CUT_OUT_PIXELS = 100


@dataclass(frozen=True)
class CutOut:
    image: Image.Image
    """RGBA."""
    embedding: Floats


@dataclass(frozen=True)
class LabelledImage:
    image: Image.Image
    labels: Image.Image
    """A label map of the same size; see `IGNORE_LABEL`."""
    cut_outs: tuple[CutOut, ...]


def label_image(
    image: Image.Image,
    tokens: Floats,
    objects: Sequence[InstanceMask],
    ignored: Mask,
    max_contact: float,
) -> LabelledImage:
    """Label `objects`, which come best first. Nothing else is taught where `ignored` is set.

    `image` has `PATCH` pixels a patch, `ignored` is (y, x) and `tokens` is (patch, channel). An
    object that runs along more than `max_contact` of a border is cut off, and gives no cut-out.
    """
    from scipy import ndimage

    labels, taken = np.where(ignored, IGNORE_LABEL, 0).astype(np.uint8), np.zeros_like(ignored)
    cut_outs = []
    for label, outline in enumerate(objects[:MAX_LABELS], 1):
        window, mask = placed(outline, image.size)
        mask = ndimage.binary_fill_holes(mask)
        free = mask & ~taken[window]
        if free.sum() <= (1 - MAX_SHARED) * mask.sum():
            labels[window][free] = IGNORE_LABEL
            continue
        labels[window][free] = label
        taken[window] |= mask
        whole = np.zeros_like(taken)
        whole[window] = mask
        contact = sum(side.mean() for side in (*whole[[0, -1]], *whole.T[[0, -1]]))
        if contact <= max_contact and (cut_out := _cut_out(image, whole, tokens)):
            cut_outs.append(cut_out)
    return LabelledImage(image, Image.fromarray(labels), tuple(cut_outs))


def placed(outline: InstanceMask, size: tuple[int, int]) -> tuple[tuple[slice, slice], Mask]:
    """Return an object's window in a picture of this width and height, and its mask there."""
    x0, y0 = np.minimum(np.rint(outline.box[:2] * size), np.subtract(size, 1)).astype(int)
    x1, y1 = np.maximum(np.rint(outline.box[2:] * size), [x0 + 1, y0 + 1]).astype(int)
    mask = Image.fromarray(outline.mask).resize((x1 - x0, y1 - y0), Image.Resampling.NEAREST)
    return (slice(y0, y1), slice(x0, x1)), np.array(mask)


def _cut_out(image: Image.Image, mask: Mask, tokens: Floats) -> CutOut | None:
    from scipy import ndimage

    # A rim of its old background would give the object away.
    inner = ndimage.binary_erosion(mask, border_value=1)
    if inner.sum() < MIN_CUT_OUT_PIXELS:
        return None
    alpha = Image.fromarray(inner).convert("L")
    box = alpha.getbbox()
    cut = image.crop(box)
    cut.putalpha(alpha.crop(box))
    cover = np.asarray(alpha.reduce(PATCH), np.float32)
    return CutOut(cut, l2_normalise(cover.ravel() @ tokens))
