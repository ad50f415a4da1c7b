"""Stage: a HOG pyramid of every image."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from findling.stages.context.pyramid import CODES, PATCH_PIXELS, hog_level, pyramid
from findling.stages.context.stored import as_pages
from findling.stages.kernels.context.windows import PATCH
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import IMAGE_ARRAYS
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.tables import Table


@dataclass(frozen=True)
class Hog(Stage):
    """Describe every image by its gradients, at eight scales to the octave."""

    name: ClassVar[str] = "hog"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("catalog",)
    reads_images: ClassVar[bool] = True
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        *IMAGE_ARRAYS,
        arrays.PAGE_COUNT,
        arrays.PAGES,
        arrays.WORKING_SIZE,
        arrays.SIGNATURE,
    )

    side: Annotated[
        int, Field(ge=PATCH_PIXELS, le=2048, description="Images shrink to this side squared.")
    ] = 448

    def run(self, ctx: StageContext) -> Table:
        return ctx.map_images(self)

    @property
    def shorter_side(self) -> int:
        return self.side

    def extract(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        image = working_image(image, full_size, self.side)
        levels = list(pyramid(image))
        if not any(len(level.corners()) for level in levels):
            return self.blank()
        thumbnail = image.resize((PATCH_PIXELS, PATCH_PIXELS), Image.Resampling.BILINEAR)
        return {
            arrays.PAGES: as_pages(levels),
            arrays.WORKING_SIZE: np.array(image.size),
            arrays.SIGNATURE: hog_level(thumbnail).codes,
        }

    def blank(self) -> Arrays:
        return {
            arrays.PAGES: np.zeros((0, arrays.PAGE_CELLS, CODES), dtype=np.uint8),
            arrays.WORKING_SIZE: np.zeros(2, dtype=np.int64),
            arrays.SIGNATURE: np.zeros((PATCH, PATCH, CODES), dtype=np.uint8),
        }


def working_image(image: Image.Image, full_size: tuple[int, int], side: int) -> Image.Image:
    """Return pyramid level 0 of an image, which may have been decoded smaller than `full_size`."""
    scale = min(1.0, side / (full_size[0] * full_size[1]) ** 0.5)
    width, height = (max(1, round(length * scale)) for length in full_size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
