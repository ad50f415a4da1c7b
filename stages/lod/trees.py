"""An image's tokens together with its regions, as the later stages read them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.schemas.common import BLOCK_IMAGES
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.lod import CELL_ORDER, GRID, REGION_RANGE, TOKENS
from findling.storage_schemas.schemas.spec import Arrays
from findling.storage_schemas.tables import Table


@dataclass(frozen=True)
class Tree:
    grid: tuple[int, int]
    """Rows and columns; 0, 0 for an image that is blank or was not read."""
    packed_tokens: NDArray[np.uint8]
    order: NDArray[np.uint16]
    ranges: NDArray[np.uint16]

    @cached_property
    def tokens(self) -> NDArray[np.float32]:
        return unpack_tokens(self.packed_tokens)

    @cached_property
    def masks(self) -> NDArray[np.bool_]:
        """(region, cell)."""
        position = np.argsort(self.order)
        return (position >= self.ranges[:, :1]) & (position < self.ranges[:, 1:])


def read_trees(features: Table, proposals: Table, ids: range) -> Iterator[Tree]:
    """Yield a tree for every id, holding one block at a time."""
    for start in range(ids.start, ids.stop, BLOCK_IMAGES):
        block = range(start, min(start + BLOCK_IMAGES, ids.stop))
        yield from trees_of(features.each_image((GRID, TOKENS), block), proposals, block)


def trees_of(images: Sequence[Arrays], proposals: Table, ids: range) -> Iterator[Tree]:
    """`images` hold these ids' grids and tokens."""
    for image, own in zip(
        images, proposals.each_image((CELL_ORDER, REGION_RANGE), ids), strict=True
    ):
        rows, columns = image[GRID].tolist()
        yield Tree((rows, columns), image[TOKENS], own[CELL_ORDER], own[REGION_RANGE])
