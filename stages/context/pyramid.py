"""HOG pyramids, at one byte (a "code") per value: their patches, and their reader."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from findling.stages.kernels.context.hog import CELL, CHANNELS, MIRRORED_CHANNELS, hog
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.context import PAGE_CELLS
from findling.storage_schemas.schemas.spec import Array, offsets, split
from findling.storage_schemas.tables import Table

PATCH = 8
"""Cells along the side of a patch."""
LEVELS_PER_OCTAVE = 8
PATCH_PIXELS = (PATCH + 2) * CELL
"""The side of a patch's box, including the border of cells that HOG normalisation uses."""
CODES = CHANNELS + 1
"""Bytes stored per cell: the 31 HOG channels, then the logarithm of `Level.texture`."""
STEPS = np.array([0.4] * 27 + [0.2357 * 18 * 0.2] * 4, dtype=np.float32) / 255
"""The value of one step of each channel's byte."""

_TEXTURE_CODES_PER_OCTAVE = 16
_TEXTURES = 2 ** (np.arange(256) / _TEXTURE_CODES_PER_OCTAVE) - 1
_MIN_TEXTURE = 9.0
_MIRRORED_CODES = np.append(MIRRORED_CHANNELS, CHANNELS)
_MAX_PAGES = 1024  # 64 MB


class Place(NamedTuple):
    """A patch's position. x and y are its top-left cell in the unmirrored level, even if `flip`."""

    image: int
    level: int
    x: int
    y: int
    flip: int = 0


def as_places(rows: Array) -> list[Place]:
    return [Place(*row) for row in rows.tolist()]


def decode(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Turn (..., 31 or 32) stored bytes into (..., 31) features."""
    features = codes[..., :CHANNELS].astype(np.float32, order="C")
    features *= STEPS
    return features


def mirror(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return (..., row, column, 32) codes as the mirrored image would give them."""
    return np.take(codes[..., ::-1, :], _MIRRORED_CODES, axis=-1)


@dataclass(frozen=True, eq=False)
class Level:
    codes: NDArray[np.uint8]
    """(row, column, 32)."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """(row, column, 31)."""
        return decode(self.codes)

    @property
    def texture(self) -> NDArray[np.float64]:
        """(row, column): the mean squared gradient, in grey levels per pixel."""
        return np.asarray(_TEXTURES[self.codes[..., CHANNELS]])

    @cached_property
    def gate(self) -> NDArray[np.bool_]:
        """(row, column): whether a cell has texture. In flat areas, HOG only amplifies noise."""
        sums = ndimage.correlate(self.texture, np.ones((3, 3)), mode="constant")
        return np.asarray(sums > _MIN_TEXTURE)

    def mirrored(self) -> "Level":
        return Level(mirror(self.codes))

    def corners(self, side: int = PATCH, *, textured: bool = True) -> NDArray[np.int64]:
        """Return (window, 2): x and y of each square window's top-left cell, in row-major order."""
        if min(self.shape) < side:
            return np.empty((0, 2), dtype=np.int64)
        strips = sliding_window_view(self.texture, side, axis=0).mean(axis=-1)
        means = sliding_window_view(strips, side, axis=1).mean(axis=-1)
        chosen = np.argwhere(means >= (_MIN_TEXTURE if textured else 0))
        return np.ascontiguousarray(chosen[:, ::-1])

    def patch(self, x: int, y: int) -> "Level":
        return Level(self.codes[y : y + PATCH, x : x + PATCH])


def cut_windows(grid: Array, x: Array, y: Array, rows: int, columns: int) -> Array:
    """Return (window, row, column, value): the windows of `grid` with top-left cells `x`, `y`."""
    return np.asarray(sliding_window_view(grid, (rows, columns, grid.shape[2]))[y, x, 0])


def sample_windows(
    levels: Sequence[Level], count: int, side: int, rng: np.random.Generator, *, textured: bool
) -> NDArray[np.uint8]:
    """Return up to `count` distinct windows, uniform over levels, as (window, side, side, 32)."""
    corners = [level.corners(side, textured=textured) for level in levels]
    chosen = split(rng.permutation(sum(map(len, corners))) < count, np.array([*map(len, corners)]))
    cut = [np.empty((0, side, side, CODES), dtype=np.uint8)]
    for level, found, own in zip(levels, corners, chosen, strict=True):
        if own.any():
            cut.append(cut_windows(level.codes, found[own, 0], found[own, 1], side, side))
    return np.concatenate(cut)


def level_scale(level: int) -> float:
    """Return the pixels of level 0 that one pixel of `level` spans."""
    return float(2 ** (level / LEVELS_PER_OCTAVE))


def level_shapes(width: int, height: int) -> list[tuple[int, int]]:
    """Return the rows and columns of cells at each level; none if a side is under 80 pixels."""
    if min(width, height) < PATCH_PIXELS:
        return []
    octaves = math.log2(min(width, height) / PATCH_PIXELS)
    scales = map(level_scale, range(math.floor(LEVELS_PER_OCTAVE * octaves + 1e-9) + 1))
    return [(round(height / s) // CELL - 2, round(width / s) // CELL - 2) for s in scales]


def hog_level(image: Image.Image) -> Level:
    """Compute the HOG cells of an RGB image whose sides are multiples of 8."""
    features, texture = hog(np.array(image))
    codes = np.dstack([features / STEPS, _TEXTURE_CODES_PER_OCTAVE * np.log2(1 + texture)])
    return Level(np.rint(codes).clip(0, 255).astype(np.uint8))


def level_windows(width: int, height: int) -> Iterator[tuple[float, float]]:
    """Yield the width and height in level 0 of each level, which is cropped to whole cells."""
    for level, (rows, columns) in enumerate(level_shapes(width, height)):
        side = cell_side(level)
        yield min((columns + 2) * side, width), min((rows + 2) * side, height)


def pyramid(image: Image.Image) -> Iterator[Level]:
    """Yield an RGB image's HOG levels."""
    shapes, windows = level_shapes(*image.size), level_windows(*image.size)
    for (rows, columns), window in zip(shapes, windows, strict=True):
        size = (columns + 2) * CELL, (rows + 2) * CELL
        yield hog_level(image.resize(size, Image.Resampling.BILINEAR, (0, 0, *window)))


def cell_side(level: int) -> float:
    """Return the pixels of level 0 that one cell of `level` spans."""
    return CELL * level_scale(level)


def cells_box(level: int, x0: float, y0: float, x1: float, y1: float) -> NDArray[np.float64]:
    """Turn edges counted in a level's cells into pixel edges of level 0."""
    return np.asarray((np.array([x0, y0, x1, y1]) + 1.0) * cell_side(level))


def patch_box(place: Place) -> NDArray[np.float64]:
    """Return x0, y0, x1, y1 in pixels of level 0."""
    x, y = place.x, place.y
    return cells_box(place.level, x - 1, y - 1, x + PATCH + 1, y + PATCH + 1)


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
