"""The stage that stores a HOG pyramid of every image, and the reader of those pyramids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from findling.stages.context import pyramid
from findling.stages.context.pyramid import CODES, PATCH, PATCH_PIXELS, Level, Place, level_shapes
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import IMAGE_ARRAYS
from findling.storage_schemas.schemas.context import PAGE_CELLS
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, offsets
from findling.storage_schemas.tables import Table

_MAX_PAGES = 1024  # 64 MB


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
        scale = min(1.0, self.side / (full_size[0] * full_size[1]) ** 0.5)
        width, height = (max(1, round(length * scale)) for length in full_size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        levels = list(pyramid.pyramid(image))
        if not any(len(level.corners()) for level in levels):
            return self.blank()
        thumbnail = image.resize((PATCH_PIXELS, PATCH_PIXELS), Image.Resampling.BILINEAR)
        cells = np.concatenate([level.codes.reshape(-1, CODES) for level in levels])
        padded = np.pad(cells, ((0, -len(cells) % PAGE_CELLS), (0, 0)))
        return {
            arrays.PAGES: padded.reshape(-1, PAGE_CELLS, CODES),
            arrays.WORKING_SIZE: np.array(image.size),
            arrays.SIGNATURE: pyramid.hog_level(thumbnail).codes,
        }

    def blank(self) -> Arrays:
        return {
            arrays.PAGES: np.zeros((0, PAGE_CELLS, CODES), dtype=np.uint8),
            arrays.WORKING_SIZE: np.zeros(2, dtype=np.int64),
            arrays.SIGNATURE: np.zeros((PATCH, PATCH, CODES), dtype=np.uint8),
        }


class Pyramids:
    """Reads pyramid levels from the `hog` stage's table, caching pages for the span of one task."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._layouts: dict[int, tuple[Array, Array]] = {}
        self._pages: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def working_size(self, image: int) -> tuple[int, int]:
        block, row = divmod(image, self._table.span)
        if block not in self._layouts:
            unit = self._table[block]
            starts = offsets(unit.read(arrays.PAGE_COUNT))
            self._layouts[block] = unit.read(arrays.WORKING_SIZE), starts
        width, height = self._layouts[block][0][row].tolist()
        return width, height

    def levels(self, places: Sequence[Place]) -> list[Level]:
        """Return the level of each place, as stored."""
        extents = [self._extent(place) for place in places]
        if len(self._pages) > _MAX_PAGES:
            self._pages.clear()
        missing: defaultdict[int, set[int]] = defaultdict(set)
        for block, pages, _, _ in extents:
            missing[block].update(page for page in pages if (block, page) not in self._pages)
        for block, wanted in missing.items():
            if rows := sorted(wanted):
                shard = self._table[block].shard(arrays.PAGES)
                for row, page in zip(rows, shard.rows(rows), strict=True):
                    self._pages[block, row] = page
        levels = []
        for block, pages, skip, (rows_of_cells, columns) in extents:
            cells = np.concatenate([self._pages[block, page] for page in pages])
            codes = cells[skip : skip + rows_of_cells * columns].copy()
            levels.append(Level(codes.reshape(rows_of_cells, columns, CODES)))
        return levels

    def whole(self, image: int) -> list[Level]:
        count = len(level_shapes(*self.working_size(image)))
        levels = self.levels([Place(image, level, 0, 0) for level in range(count)])
        self._pages.clear()
        return levels

    def _extent(self, place: Place) -> tuple[int, range, int, tuple[int, int]]:
        """Return a level's block, its pages, its offset in cells on the first, and its shape."""
        shapes = level_shapes(*self.working_size(place.image))[: place.level + 1]
        block, row = divmod(place.image, self._table.span)
        stop = int(self._layouts[block][1][row]) * PAGE_CELLS + sum(r * c for r, c in shapes)
        first, skip = divmod(stop - shapes[-1][0] * shapes[-1][1], PAGE_CELLS)
        return block, range(first, -(-stop // PAGE_CELLS)), skip, shapes[-1]
