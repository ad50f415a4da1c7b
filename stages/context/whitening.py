"""Whitening of HOG patches, so that dot products discount what all patches have in common.

Statistics include every window's mirror image, so the covariance splits into an even and an odd
part (see `fold_windows`). That halves the work, and one product scores a window and its mirror.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.linalg import blas

from findling.stages.context.pyramid import Level
from findling.stages.kernels.context.windows import HALF, fold_windows

Metric: TypeAlias = Literal["cosine", "lda"]
"""The cosine of whitened, normalised patches, or the paper's exemplar LDA on raw HOG."""

_CORNER = np.zeros((1, 2), dtype=np.int64)


def window_moments(parts: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Return the sum (992,) of the even parts, and each part's sum of products (2, 992, 992)."""
    return parts[0].sum(axis=0, dtype=np.float64), np.stack([part.T @ part for part in parts])


@dataclass(frozen=True, eq=False)
class Whitening:
    metric: Metric
    centre: NDArray[np.float32]
    """(992,): the mean of the even part. The odd part's is 0."""
    roots: NDArray[np.float32]
    """(2, 992, 992), lower triangular: RᵀR is the inverse covariance of each part."""

    @classmethod
    def fit(
        cls,
        metric: Metric,
        count: int,
        sums: NDArray[np.float64],
        products: NDArray[np.float64],
        ridge: float,
    ) -> "Whitening":
        """Fit to the `window_moments` of `count` windows, with `ridge` added to the variances."""
        centre = sums / count
        covariances = products / count + ridge * np.eye(HALF)
        covariances[0] -= np.outer(centre, centre)
        roots = [
            linalg.solve_triangular(linalg.cholesky(part, lower=True), np.eye(HALF), lower=True)
            for part in covariances
        ]
        return cls(metric, centre.astype(np.float32), np.array(roots, dtype=np.float32))

    def centred(self, level: Level, corners: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the windows at `corners`, less the mean, as (2, window, 992)."""
        return fold_windows(level.features, corners, self.metric == "cosine", self.centre)

    def whiten_in_place(self, parts: NDArray[np.float32]) -> None:
        for root, part in zip(self.roots, parts, strict=True):
            blas.strmm(1.0, root.T, part.T, trans_a=True, overwrite_b=True)

    def embed(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Embed (patch, 8, 8, 32) codes as (patch, 1984), of unit length under "cosine".

        This is Cholesky whitening. It differs from ZCA by a rotation, so dot products are the same.
        """
        parts = np.empty((2, len(patches), HALF), dtype=np.float32)
        for row, codes in enumerate(patches):
            parts[:, row] = self.centred(Level(codes), _CORNER)[:, 0]
        if len(patches):
            self.whiten_in_place(parts)
        if self.metric == "cosine":
            parts /= lengths(parts)[:, None]
        return np.concatenate(list(parts), axis=1)

    def detectors(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return (2, 992, patch): linear filters that score `centred` windows against patches."""
        halves = np.split(self.embed(patches), 2, axis=1)
        return np.stack([root.T @ half.T for root, half in zip(self.roots, halves, strict=True)])


def lengths(parts: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the length of each of (2, window, 992), counted as at least 1e-7."""
    return np.asarray(np.maximum(np.sqrt(np.vecdot(parts, parts).sum(axis=0)), np.float32(1e-7)))
