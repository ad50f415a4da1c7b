"""Products of regions' RoI descriptors, without ever forming those: each has 25,088 values.

An image's regions overlap heavily, so their descriptors lie close to a space of few dimensions.
`Reduced` works in that space, and `exact_affinity` works bin by bin.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.lod_paper.pooling import (
    BINS,
    SIDE,
    add_expanded,
    pool_bin,
    sum_by_slot,
)
from findling.storage_schemas.schemas.spec import Array

Floats = NDArray[np.float32]

STRIDE = 16
MARGIN = 0.25
"""Of a box's side. A best box is often a part, and what is around it says of what."""


@dataclass(frozen=True)
class Regions:
    cells: Floats
    """(row, column, channel), a cell for every `STRIDE` pixels."""
    boxes: Array

    @cached_property
    def _distinct(self) -> tuple[Array, Array]:
        corners = (self.boxes.astype(np.int64) + STRIDE // 2) // STRIDE
        corners[:, 2:] += 1 - corners[:, :2]
        _, first, which = np.unique(
            corners @ 4096 ** np.arange(4), return_index=True, return_inverse=True
        )
        return corners[first], which

    @property
    def footprints(self) -> Array:
        """The distinct boxes on the grid: a descriptor depends on nothing else."""
        return self._distinct[0]

    @property
    def which(self) -> Array:
        """Each box's footprint."""
        return self._distinct[1]

    def bins(self) -> Iterator[tuple[Floats, Array]]:
        return (pool_bin(self.cells, self.footprints, index) for index in range(BINS))

    def descriptors(self) -> Floats:
        """Return (region, 7, 7, channel). Only for a few regions."""
        pooled = np.stack([maxima[slots[self.which]] for maxima, slots in self.bins()], axis=1)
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
    total = np.zeros((len(one.footprints), len(other.footprints)), np.float32)
    for (ours, rows), (theirs, columns) in zip(one.bins(), other.bins(), strict=True):
        add_expanded(total, ours @ theirs.T, rows, columns)
    return total[one.which].take(other.which, axis=1)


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
class Reduced:
    """Descriptors, projected: they are `basis @ components`."""

    basis: Floats
    components: Floats

    @classmethod
    def of(cls, regions: Regions, basis: Floats) -> "Reduced":
        merged = sum_by_slot(basis, regions.which, len(regions.footprints))
        parts = [
            sum_by_slot(merged, slots, len(maxima)).T @ maxima for maxima, slots in regions.bins()
        ]
        return cls(basis, np.concatenate(parts, axis=1))

    def affinities(self, other: "Reduced") -> tuple[Floats, Floats]:
        """Return the products and their transpose: a second product is quicker than a copy."""
        ours = self.basis @ (self.components @ other.components.T)
        return ours @ other.basis.T, other.basis @ ours.T
