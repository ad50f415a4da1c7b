"""What every method finds, as plain records. Reports, exports and scoring read only these."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from PIL import Image

from findling.storage_schemas.schemas.encodings import Mask
from findling.storage_schemas.schemas.spec import Floats, Integers

UNCATEGORISED = -1
_HUNDREDS = 10**12
"""What each hundred of an object's rank adds to its id."""

Ids = TypeVar("Ids", int, Integers)


def object_id(image_id: Ids, rank: Ids) -> Ids:
    """Return the id of an image's `rank`-th best object, from 0. Other images do not move it."""
    return rank // 100 * _HUNDREDS + image_id * 100 + rank % 100


def image_and_rank(object_id: Ids) -> tuple[Ids, Ids]:
    return object_id % _HUNDREDS // 100, object_id // _HUNDREDS * 100 + object_id % 100


def category_name(category: int) -> str:
    return "uncategorised" if category == UNCATEGORISED else f"category {category}"


@dataclass(frozen=True, eq=False)
class FoundObject:
    """One row of an image's `Instances`, with its id."""

    id: int
    """See `object_id`."""
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1: 0-based pixel edges of the upright, full-size image."""
    score: float
    category: int
    """From 0, or `UNCATEGORISED`."""
    embedding: Floats
    """Of unit length."""
    box_mask: Mask | None
    """(row, column), stretched over exactly the box. None if the method has none."""

    def mask(self, width: int, height: int) -> Mask:
        """Return the mask on its `width` × `height` image; without one, the filled box."""
        x0, y0, x1, y1 = (round(edge) for edge in self.box)
        full = np.zeros((height, width), dtype=bool)
        inside = full[y0:y1, x0:x1]
        if inside.size:
            inside[:] = self.stretched_mask(inside.shape[1], inside.shape[0])
        return full

    def stretched_mask(self, width: int, height: int) -> Mask:
        """Return the mask over its box alone, at this size; without one, all true."""
        if self.box_mask is None:
            return np.ones((height, width), dtype=bool)
        stored = Image.fromarray(self.box_mask.astype(np.uint8) * 255)
        return np.asarray(stored.resize((width, height), Image.Resampling.BILINEAR)) > 127

    def area_and_centroid(self) -> tuple[float, float, float]:
        """Return the mask's area in pixels, and its centroid's x and y; without one, the box's."""
        x0, y0, x1, y1 = self.box
        area, x, y = (x1 - x0) * (y1 - y0), (x0 + x1) / 2, (y0 + y1) / 2
        if self.box_mask is not None:
            left, top, right, bottom = map(round, self.box)
            mask = self.stretched_mask(max(right - left, 1), max(bottom - top, 1))
            if area := int(np.count_nonzero(mask)):
                x = left + 0.5 + mask.sum(0, np.int32) @ np.arange(mask.shape[1]) / area
                y = top + 0.5 + mask.sum(1, np.int32) @ np.arange(mask.shape[0]) / area
        return round(float(area), 2), round(float(x), 2), round(float(y), 2)


@dataclass(frozen=True)
class FoundImage:
    id: int
    key: str
    width: int
    height: int
    objects: tuple[FoundObject, ...]
    """Best first."""
    time: float | None = None
    """For a frame, the seconds since the start of its video."""


@dataclass(frozen=True)
class FileStatus:
    key: str
    status: Literal["ok", "skipped", "failed"]
    reason: str
    """Why it was skipped or failed; for a file that was read, a note such as "truncated"."""
