"""Reads PASCAL VOC's instance masks: one PNG per image, in which each object has its own number."""

from pathlib import Path

import numpy as np
from PIL import Image

from findling.stages.annotations.masks import TrueMasks, mask_from_pixels
from findling.stages.annotations.records import TrueImage, as_boxes
from findling.storage_schemas.errors import UsageError

IGNORED = 255


def read_voc_masks(path: Path, folder: Path) -> TrueImage:
    from scipy import ndimage

    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.mode not in ("P", "L"):
                raise ValueError(f"its pixels are {image.mode}, not numbers up to 255")
            size, numbers = image.size, np.asarray(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"{path} is not an instance mask: {error}.",
            "Save a palette or grey PNG, with 0 for background and 255 for pixels to ignore.",
        ) from None
    windows = enumerate(ndimage.find_objects(numbers, IGNORED - 1), 1)
    objects = {number: window for number, window in windows if window}
    if not objects and numbers.any():
        raise UsageError(
            f"{path} holds only 0 and 255, so it does not tell objects apart.",
            "Number the objects from 1; 255 marks pixels to ignore.",
        )
    masks = [mask_from_pixels(numbers == number) for number in objects]
    return TrueImage(
        path.relative_to(folder).as_posix(),
        classes=("object",) * len(objects),
        boxes=as_boxes([(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in objects.values()]),
        size=size,
        masks=TrueMasks(size, masks, valid=mask_from_pixels(numbers != IGNORED)),
        is_only_masks=True,
    )
