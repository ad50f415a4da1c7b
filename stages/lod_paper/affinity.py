"""Dot products of RoI-pooled descriptors, without forming the descriptors (25,088 values each).

An image's regions overlap heavily, so their descriptors are close to low-rank. That allows a fast
approximation, `LowRankDescriptors`, which is fitted to a sample of the regions: the *landmarks*.
Adjacent bins overlap too, so it uses only every other one, as on a chessboard.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from findling.stages.kernels.lod_paper.regions import SIDE, STRIDE, add_expanded, pool_bin
from findling.storage_schemas.schemas.spec import Array, Floats

MARGIN = 0.25
"""Context added around a box, as a share of its side, since the best box is often only a part."""
ALL_BINS, HALF_THE_BINS = range(SIDE * SIDE), range(0, SIDE * SIDE, 2)
LANDMARKS_PER_COMPONENT = 5
MIN_SHARE = 1e-5
"""An eigenvalue below this share of the greatest is only rounding."""


@dataclass(frozen=True)
class Regions:
    cells: Floats
    """(row, column, channel): the feature map."""
    boxes: Array

    def bins(self, indices: range = ALL_BINS) -> Iterator[tuple[Floats, Array]]:
        boxes = self.boxes.astype(np.int64)
        return (pool_bin(self.cells, boxes, index) for index in indices)

    def take(self, regions: Array) -> "Regions":
        return Regions(self.cells, self.boxes[regions])

    def descriptors(self) -> Floats:
        """Return the RoI-pooled (region, 7, 7, channel) features. Use it on a few regions only."""
        pooled = np.stack([maxima[slots] for maxima, slots in self.bins()], axis=1)
        return pooled.reshape(len(self.boxes), SIDE, SIDE, self.cells.shape[2])

    def with_margins(self) -> "Regions":
        sides = np.tile(self.boxes[:, 2:] - self.boxes[:, :2], 2)
        frame = np.tile(self.cells.shape[1::-1], 2) * STRIDE
        wider = np.rint(self.boxes + MARGIN * sides * [-1, -1, 1, 1])
        return Regions(self.cells, wider.clip(0, np.maximum(self.boxes, frame)))

    def normalised(self) -> "Regions":
        """Divide all the descriptors by their largest entry."""
        peaks = Regions(self.cells.max(axis=2, keepdims=True), self.boxes).descriptors()
        return Regions(self.cells / np.float32(peaks.max(initial=0) or 1), self.boxes)

    def affinity(self, other: "Regions", indices: range = ALL_BINS) -> Floats:
        """Return the exact dot products, as a sum over bins."""
        total = np.zeros((len(self.boxes), len(other.boxes)), np.float32)
        both = zip(self.bins(indices), other.bins(indices), strict=True)
        for (ours, rows), (theirs, columns) in both:
            add_expanded(total, ours @ theirs.T, rows, columns)
        return total


def seen_boxes(boxes: Array, full_size: Array, seen_size: Array) -> Array:
    """Convert boxes from full-size pixels to whole pixels of the network's input."""
    scale = np.tile(seen_size / np.maximum(full_size, 1), 2)
    return np.asarray(np.floor(boxes * scale + 0.5), np.int64)


def on_grid(cells: Array, size: Array) -> Array:
    columns, rows = size // STRIDE
    return cells[: rows * columns].reshape(rows, columns, cells.shape[1])


def _landmarks(regions: int, components: int) -> Array:
    count = min(regions, LANDMARKS_PER_COMPONENT * components)
    return np.arange(count) * regions // count


def principal_basis(regions: Regions, components: int) -> Floats:
    """Return (region, component): the descriptors along the landmarks' leading directions.

    This is Nyström's method. Columns past the landmarks' rank are zero.
    """
    basis = np.zeros((len(regions.boxes), components), np.float32)
    if basis.size:
        landmarks = _landmarks(*basis.shape)
        products = regions.affinity(regions.take(landmarks), HALF_THE_BINS)
        squares, vectors = np.linalg.eigh(products[landmarks])
        kept = np.flatnonzero(squares > MIN_SHARE * squares[-1])[::-1][:components]
        basis[:, : len(kept)] = products @ vectors[:, kept] / np.sqrt(squares[kept])
    return basis


@dataclass(frozen=True)
class LowRankDescriptors:
    """A low-rank approximation of an image's descriptors, as `basis @ components`."""

    basis: Floats
    components: Floats

    @classmethod
    def of(cls, regions: Regions, basis: Floats) -> "LowRankDescriptors":
        """Recover the directions from the landmarks, which alone are pooled."""
        landmarks = _landmarks(*basis.shape)
        inverse = np.linalg.pinv(basis[landmarks], MIN_SHARE)
        inverse *= (len(ALL_BINS) / len(HALF_THE_BINS)) ** 0.5
        pooled = regions.take(landmarks).bins(HALF_THE_BINS)
        parts = [inverse @ maxima[slots] for maxima, slots in pooled]
        return cls(basis, np.concatenate(parts, axis=1))

    def take(self, regions: Array) -> "LowRankDescriptors":
        return LowRankDescriptors(self.basis[regions], self.components)

    def affinity(self, other: "LowRankDescriptors") -> Floats:
        return self.basis @ (self.components @ other.components.T) @ other.basis.T
