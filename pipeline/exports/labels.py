"""An object prepared for export: named, clipped to its image, and as RLE or polygons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject

Shape = Literal["boxes", "polygons", "masks"]
Polygon = NDArray[np.float64]
"""(corner, 2): x and y in pixels. At least three corners, and the first is not repeated."""

POLYGON_TOLERANCE = 0.004
"""How far a polygon may deviate from the mask's contour, as a share of the box's diagonal."""


@dataclass(frozen=True)
class Label:
    found: FoundObject
    image: FoundImage
    name: str
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1, clipped to the image and rounded to 0.01 pixel. Never empty."""
    keypoints: NDArray[np.float64] | None = None
    """(keypoint, 3): x, y and COCO's visibility."""

    @property
    def has_mask(self) -> bool:
        return self.found.box_mask is not None

    @property
    def pixel_box(self) -> tuple[int, int, int, int]:
        """The box in whole pixels, at least one each way."""
        x0, y0, x1, y1 = (round(edge) for edge in self.box)
        x0, y0 = min(x0, self.image.width - 1), min(y0, self.image.height - 1)
        return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)

    def pixels(self) -> NDArray[np.bool_]:
        """Return the (row, column) mask within `pixel_box`; without a mask, the filled box.

        Only the box is rendered, so that an object's cost does not depend on its image's size.
        """
        x0, y0, x1, y1 = (round(edge) for edge in self.found.box)
        left, top, right, bottom = self.pixel_box
        if not self.has_mask or not (x0 <= left < right <= x1 and y0 <= top < bottom <= y1):
            return np.full((bottom - top, right - left), not self.has_mask)
        boxed = self.found.stretched_mask(x1 - x0, y1 - y0)
        return boxed[top - y0 : bottom - y0, left - x0 : right - x0]

    def run_lengths(self) -> tuple[dict[str, Any], int]:
        """Return the mask as COCO's compressed, column-major RLE, and its area."""
        pixels, (left, top, _, _) = self.pixels(), self.pixel_box
        size, end = [self.image.height, self.image.width], self.image.height * self.image.width
        changes = np.diff(pixels, axis=0, prepend=False, append=False)
        rows, columns = np.divmod(np.flatnonzero(changes), changes.shape[1])
        edges = (columns + left) * self.image.height + rows + top
        offsets, repeats = np.unique(edges, return_counts=True)
        # A run that goes on into the next column ends and begins at the same offset.
        runs = np.diff(offsets[(repeats == 1) & (offsets < end)], prepend=0, append=end)
        compressed = coco_mask.frPyObjects({"size": size, "counts": runs.tolist()}, *size)
        area = int(np.count_nonzero(pixels))
        return {"size": size, "counts": compressed["counts"].decode("ascii")}, area

    def polygons(self) -> list[Polygon]:
        """Return a polygon for each connected part, largest first. Without any, return the box."""
        x0, y0, x1, y1 = self.box
        sized = [(polygon_area(part), part) for part in self._outlines()]
        parts = [part for area, part in sorted(sized, key=lambda pair: -pair[0]) if area]
        return parts or [np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])]

    def polygon(self) -> Polygon:
        """Return a single polygon, in which lines of zero width join the parts."""
        return reduce(_joined, self.polygons())

    def _outlines(self) -> Iterator[Polygon]:
        from findling.stages.kernels.contours import douglas_peucker, outer_contours

        mask = self.found.box_mask
        if mask is None:
            return
        x0, y0, x1, y1 = self.found.box
        scale = np.array([(x1 - x0) / mask.shape[1], (y1 - y0) / mask.shape[0]])
        tolerance = max(0.5, POLYGON_TOLERANCE * math.hypot(x1 - x0, y1 - y0))
        # Contours cut corners. Repeating the border moves those cuts outside the box.
        padded = np.zeros((mask.shape[0] + 4, mask.shape[1] + 4), bool)
        padded[2:-2, 2:-2] = mask
        padded[[1, -2]] = padded[[2, -3]]
        padded[:, [1, -2]] = padded[:, [2, -3]]
        for contour in outer_contours(padded):
            exact = ((contour - 2) * scale + (x0, y0)).clip(self.box[:2], self.box[2:])
            simple = exact[douglas_peucker(exact, tolerance)]
            yield (simple if len(simple) > 3 else exact)[:-1].round(2)


def polygon_area(polygon: Polygon) -> float:
    x, y = (polygon - polygon[0]).T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def _joined(one: Polygon, other: Polygon) -> Polygon:
    """Splice `other` into `one` at their closest pair of corners."""
    gaps = np.linalg.norm(one[:, None] - other, axis=2)
    here, there = divmod(int(gaps.argmin()), len(other))
    return np.concatenate([one[: here + 1], other[there:], other[: there + 1], one[here:]])


def labels_of(image: FoundImage, names: Names) -> Sequence[Label]:
    """Return the objects to export, best first. `names` has been applied to the image."""
    labels = []
    for found in image.objects:
        x0, y0, x1, y1 = (
            round(float(min(max(edge, 0), limit)), 2)
            for edge, limit in zip(found.box, (image.width, image.height) * 2, strict=True)
        )
        if x1 > x0 and y1 > y0:
            labels.append(Label(found, image, names.name(found.category), (x0, y0, x1, y1)))
    return labels
