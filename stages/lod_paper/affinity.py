"""Dot products of RoI-pooled descriptors, without forming the descriptors (25,088 values each).

An image's regions overlap heavily, so their descriptors are close to low-rank. That allows a fast
approximation, `LowRankDescriptors`. `exact_affinity` sums over the 7 × 7 pooling bins instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from findling.stages.kernels.lod_paper import pooling
from findling.stages.kernels.lod_paper.pooling import BINS, SIDE, Floats, sum_by_slot
from findling.storage_schemas.schemas.spec import Array

STRIDE = 16
MARGIN = 0.25
"""Context added around a box, as a share of its side, since the best box is often only a part."""


@dataclass(frozen=True)
class Regions:
    cells: Floats
    """(row, column, channel): the feature map, with a cell for every `STRIDE` pixels."""
    boxes: Array

    @cached_property
    def _distinct(self) -> tuple[Array, Array]:
        corners = (self.boxes.astype(np.int64) + STRIDE // 2) // STRIDE
        corners[:, 2:] += 1 - corners[:, :2]
        _, first, roi_index = np.unique(
            corners @ 4096 ** np.arange(4), return_index=True, return_inverse=True
        )
        return corners[first], roi_index

    @property
    def rois(self) -> Array:
        """(RoI, 4): the distinct boxes after rounding to cells, as x, y, width and height."""
        return self._distinct[0]

    @property
    def roi_index(self) -> Array:
        """(box,): each box's row in `rois`."""
        return self._distinct[1]

    def bins(self) -> Iterator[tuple[Floats, Array]]:
        return (pooling.pool_bin(self.cells, self.rois, index) for index in range(BINS))

    def descriptors(self) -> Floats:
        """Return the RoI-pooled (region, 7, 7, channel) features. Use it on a few regions only."""
        pooled = np.stack([maxima[slots[self.roi_index]] for maxima, slots in self.bins()], axis=1)
        return pooled.reshape(len(self.boxes), SIDE, SIDE, -1)

    def with_margins(self) -> "Regions":
        sides = np.tile(self.boxes[:, 2:] - self.boxes[:, :2], 2)
        frame = np.tile(self.cells.shape[1::-1], 2) * STRIDE
        wider = np.rint(self.boxes + MARGIN * sides * [-1, -1, 1, 1])
        return Regions(self.cells, wider.clip(0, np.maximum(self.boxes, frame)).astype(np.int64))

    def normalised(self) -> "Regions":
        """Divide all the descriptors by their largest entry."""
        largest = max(maxima.max(initial=0) for maxima, _ in self.bins())
        return Regions(self.cells / np.float32(largest or 1), self.boxes)


def exact_affinity(one: Regions, other: Regions) -> Floats:
    total = np.zeros((len(one.rois), len(other.rois)), np.float32)
    for (ours, rows), (theirs, columns) in zip(one.bins(), other.bins(), strict=True):
        pooling.add_expanded(total, ours @ theirs.T, rows, columns)
    return total[one.roi_index].take(other.roi_index, axis=1)


def principal_basis(regions: Regions, components: int) -> Floats:
    """Return (region, component): the descriptors' leading left singular vectors, or zeros."""
    from sklearn.utils.extmath import randomized_svd

    basis = np.zeros((len(regions.boxes), components), np.float32)
    if basis.size:
        gram = exact_affinity(regions, regions)
        found = min(components, len(basis))
        basis[:, :found] = randomized_svd(
            gram, found, n_iter=2, power_iteration_normalizer="QR", random_state=0
        )[0]
    return basis


@dataclass(frozen=True)
class LowRankDescriptors:
    """A low-rank approximation of an image's descriptors, as `basis @ components`."""

    basis: Floats
    components: Floats

    @classmethod
    def of(cls, regions: Regions, basis: Floats) -> "LowRankDescriptors":
        merged = sum_by_slot(basis, regions.roi_index, len(regions.rois))
        parts = [
            sum_by_slot(merged, slots, len(maxima)).T @ maxima for maxima, slots in regions.bins()
        ]
        return cls(basis, np.concatenate(parts, axis=1))

    def affinities(self, other: "LowRankDescriptors") -> tuple[Floats, Floats]:
        """Return the dot products and their transpose, which is faster to compute than copy."""
        ours = self.basis @ (self.components @ other.components.T)
        return ours @ other.basis.T, other.basis @ ours.T
