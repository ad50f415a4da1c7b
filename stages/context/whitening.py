"""Whitening of patches, so that dot products discount what all patches have in common.

Statistics include every window's mirror image, so the covariance splits into an even and an odd
part (see `fold`). That halves the work, and one product scores a window and its mirror.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field
from scipy import linalg
from scipy.linalg import blas

from findling.stages.context import sizes
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.pyramid import PATCH, decode, mirror, sample_windows
from findling.stages.kernels.context.hog import CHANNELS
from findling.stages.protocol import Growth, Stage, StageContext, Table, TaskOutput, spans
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Bytes, Doubles, Floats

Metric: TypeAlias = Literal["cosine", "lda"]
"""The cosine of whitened, normalised patches, or the paper's exemplar LDA on raw HOG."""

HALF = PATCH * PATCH * CHANNELS // 2
"""Values in each of a window's two parts."""
_MAX_IMAGES = 1500
_WINDOWS_PER_IMAGE = 250
_UNIT_WINDOWS = 25_000


def fold(plain: Floats, mirrored: Floats, metric: Metric) -> Floats:
    """Return (2, window, 992), given (window, 8, 8, 31) windows and their mirror images.

    With a and b their left halves, the parts are (a + b) / √2 and (a - b) / √2. That is a rotation,
    so lengths and dot products are kept, and mirroring merely negates the second part. Under
    "cosine", each window also loses its own mean and is scaled to length 1.
    """
    a, b = plain[:, :, : PATCH // 2], mirrored[:, :, : PATCH // 2]
    parts = np.empty((2, len(a), HALF), dtype=np.float32)
    np.add(a, b, out=parts[0].reshape(a.shape))
    np.subtract(a, b, out=parts[1].reshape(a.shape))
    if metric == "cosine":
        parts[0] -= parts[0].mean(axis=1, keepdims=True)
    parts *= 1 / lengths(parts)[:, None] if metric == "cosine" else 0.5**0.5
    return parts


def lengths(parts: Floats) -> Floats:
    """Return the length of each of (2, window, 992), counted as at least 1e-7."""
    return np.asarray(np.maximum(np.sqrt(np.vecdot(parts, parts).sum(axis=0)), np.float32(1e-7)))


@dataclass(frozen=True, eq=False)
class Whitening:
    metric: Metric
    centre: Floats
    """(992,): the mean of the even part. The odd part's is 0."""
    roots: Floats
    """(2, 992, 992), lower triangular: RᵀR is the inverse covariance of each part."""

    @classmethod
    def read(cls, table: Table) -> "Whitening":
        metric: Metric = "cosine" if table.total("normalised") else "lda"
        return cls(metric, *map(table[0].read, Whiten.outputs))

    @classmethod
    def fit(
        cls,
        metric: Metric,
        centre: Doubles,
        products: Doubles,
        ridge: float,
    ) -> "Whitening":
        """Fit to the mean of the even parts, and each part's mean outer product."""
        covariances = products + ridge * np.eye(HALF)
        covariances[0] -= np.outer(centre, centre)
        roots = [
            linalg.solve_triangular(linalg.cholesky(part, lower=True), np.eye(HALF), lower=True)
            for part in covariances
        ]
        return cls(metric, centre.astype(np.float32), np.array(roots, dtype=np.float32))

    def whiten_in_place(self, centred: Floats) -> None:
        for root, part in zip(self.roots, centred, strict=True):
            blas.strmm(1.0, root.T, part.T, trans_a=True, overwrite_b=True)

    def embed(self, patches: Bytes) -> Floats:
        """Embed (patch, 8, 8, 32) codes as (patch, 1984), of unit length under "cosine".

        This is Cholesky whitening. It differs from ZCA by a rotation, so dot products are the same.
        """
        if not len(patches):
            return np.empty((0, 2 * HALF), dtype=np.float32)
        parts = fold(decode(patches), decode(mirror(patches)), self.metric)
        parts[0] -= self.centre
        self.whiten_in_place(parts)
        if self.metric == "cosine":
            parts /= lengths(parts)[:, None]
        return np.concatenate(list(parts), axis=1)

    def detectors(self, patches: Bytes) -> Floats:
        """Return (2, patch, 992): linear filters that score folded, centred windows."""
        return np.stack(np.split(self.embed(patches), 2, axis=1)) @ self.roots


class Whiten(Stage):
    """Learn what is common to all patches, so that retrieval can discount it."""

    name = "whitening"
    version = 1
    inputs = ("hog", "duplicates")
    outputs = (arrays.WINDOW_CENTRE, arrays.WHITENING_ROOTS)

    metric: Annotated[
        Metric, Field(description="Whitened `cosine`, or the paper's exemplar `lda`.")
    ] = "cosine"
    ridge: Annotated[float, Field(gt=0, description="Added to every variance.")] = 0.001
    windows: Annotated[
        int | None, Field(ge=1, description="To learn from; by default 50,000 to a million.")
    ] = None
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        if self.windows:
            return Growth(1.0)
        return Growth(sizes.whitening_windows(images) / sizes.whitening_windows(sample))

    def run(self, ctx: StageContext) -> Table:
        return self.learn(ctx, Collection(ctx), scratch=False)

    def learn(self, ctx: StageContext, collection: Collection, *, scratch: bool) -> Table:
        windows = self.windows or sizes.whitening_windows(len(collection))
        images = min(len(collection), _MAX_IMAGES, -(-windows // _WINDOWS_PER_IMAGE))
        each = -(-windows // images)
        units = spans(images, max(1, _UNIT_WINDOWS // each))
        sums = ctx.map("sums", partial(self._add_up, collection, each), units, scratch=True)
        return ctx.once("model", partial(self._fit, sums), scratch=scratch)

    def _add_up(self, collection: Collection, each: int, positions: range) -> TaskOutput:
        sums, products, count = np.zeros(HALF), np.zeros((2, HALF, HALF), dtype=np.float32), 0
        for _, levels, rng in collection.draw(positions, self.seed, Purpose.WHITENING):
            windows = sample_windows(levels, each, PATCH, rng, textured=True)
            parts = fold(decode(windows), decode(mirror(windows)), self.metric)
            sums += parts[0].sum(axis=0, dtype=np.float64)
            products += [part.T @ part for part in parts]
            count += len(windows)
        return TaskOutput(
            {arrays.WINDOW_SUM: sums, arrays.WINDOW_PRODUCTS: products}, {"windows": count}
        )

    def _fit(self, sums: Table) -> TaskOutput:
        first, second = np.zeros(HALF), np.zeros((2, HALF, HALF))
        for unit in sums:
            first += unit.read(arrays.WINDOW_SUM)
            second += unit.read(arrays.WINDOW_PRODUCTS)
        count = sums.total("windows")
        model = Whitening.fit(self.metric, first / count, second / count, self.ridge)
        return TaskOutput(
            {arrays.WINDOW_CENTRE: model.centre, arrays.WHITENING_ROOTS: model.roots},
            {"normalised": self.metric == "cosine"},
        )
