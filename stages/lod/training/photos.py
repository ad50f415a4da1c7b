"""Photographs with model-made labels, and the objects cut out of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.stages.lod.head.decoding import resized
from findling.stages.lod.head.network import Floats
from findling.stages.lod.head.refining import MaskRefiner
from findling.storage_schemas.schemas.encodings import l2_normalise

CELL = 14
IGNORE_LABEL = 255
"""In a map of labels, 0 is background and each other number is one object."""
MAX_LABELS = 8
MIN_PIXELS = 500
MAX_CONTACT = 0.6
"""An object that runs along more than this of a border is cut off, and is not pasted."""


@dataclass(frozen=True)
class CutOut:
    image: Image.Image
    """RGBA."""
    embedding: Floats


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    labels: Image.Image
    cut_outs: tuple[CutOut, ...]


def label_photo(
    image: Image.Image, tokens: Floats, soft_masks: Sequence[Floats], doubt: Floats
) -> Photo:
    """`soft_masks` are the soft masks of the sure objects, best first. Where the map `doubt` is
    above a half there may be others, so nothing is taught there.
    """
    from scipy import ndimage

    labels = np.where(resized(doubt, image.size) > 0.5, IGNORE_LABEL, 0).astype(np.uint8)
    guide, cut_outs = MaskRefiner(image, len(tokens)), []
    for number, soft_mask in reversed(list(enumerate(soft_masks[:MAX_LABELS], 1))):
        outline = guide.outline(soft_mask)
        if outline is None or outline.mask.sum() < MIN_PIXELS:
            continue
        x0, y0, x1, y1 = np.rint(outline.box * (image.size * 2)).astype(int).tolist()
        mask = np.zeros(labels.shape, bool)
        mask[y0:y1, x0:x1] = ndimage.binary_fill_holes(outline.mask)
        labels[mask] = number
        if sum(side.mean() for side in (*mask[[0, -1]], *mask.T[[0, -1]])) < MAX_CONTACT:
            cut_outs.append(_cut_out(image, mask, tokens))
    return Photo(image, Image.fromarray(labels), tuple(cut_outs))


def _cut_out(image: Image.Image, mask: NDArray[np.bool_], tokens: Floats) -> CutOut:
    from scipy import ndimage

    # A rim of its old background would give the object away.
    alpha = Image.fromarray(ndimage.binary_erosion(mask, border_value=1)).convert("L")
    whole = Image.merge("RGBA", (*image.split(), alpha))
    cover = mask.reshape(-1, CELL, image.width // CELL, CELL).mean(axis=(1, 3))
    return CutOut(whole.crop(alpha.getbbox()), l2_normalise(cover.ravel() @ tokens))
