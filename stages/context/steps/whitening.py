"""Stage: the mean and covariance of patches across the collection."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.sampling import sample_corners
from findling.stages.context.stored import Collection, Purpose
from findling.stages.context.whitening import Metric, Whitening, window_moments
from findling.stages.kernels.context.windows import HALF, PATCH, fold_windows
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_MAX_IMAGES = 1500
_WINDOWS_PER_IMAGE = 250
_UNIT_WINDOWS = 25_000


@dataclass(frozen=True)
class Whiten(Stage):
    """Learn what is common to all patches, so that retrieval can discount it."""

    name: ClassVar[str] = "whitening"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (arrays.WINDOW_CENTRE, arrays.WHITENING_ROOTS)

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
        return self.learn(ctx, Collection(ctx.table("hog"), ctx.table("duplicates")), scratch=False)

    def learn(self, ctx: StageContext, collection: Collection, *, scratch: bool) -> Table:
        windows = self.windows or sizes.whitening_windows(len(collection))
        images = min(len(collection), _MAX_IMAGES, -(-windows // _WINDOWS_PER_IMAGE))
        each = -(-windows // images)
        units = spans(images, max(1, _UNIT_WINDOWS // each))
        sums = ctx.map("sums", partial(self._add_up, collection, each), units, scratch=True)
        return ctx.once("model", partial(self._fit, sums), scratch=scratch)

    def _add_up(self, collection: Collection, each: int, positions: range) -> TaskOutput:
        origin = np.zeros(HALF, dtype=np.float32)
        parts = [
            fold_windows(level.features, corners, self.metric == "cosine", origin)
            for _, levels, rng in collection.draw(positions, self.seed, Purpose.WHITENING)
            for level, corners in sample_corners(levels, each, PATCH, rng, textured=True)
        ]
        sums, products = window_moments(np.concatenate(parts, axis=1))
        windows = sum(part.shape[1] for part in parts)
        return TaskOutput(
            {arrays.WINDOW_SUM: sums, arrays.WINDOW_PRODUCTS: products}, {"windows": windows}
        )

    def _fit(self, sums: Table) -> TaskOutput:
        first, second = np.zeros(HALF), np.zeros((2, HALF, HALF))
        for unit in sums:
            first += unit.read(arrays.WINDOW_SUM)
            second += unit.read(arrays.WINDOW_PRODUCTS)
        model = Whitening.fit(self.metric, int(sums.total("windows")), first, second, self.ridge)
        return TaskOutput(
            {arrays.WINDOW_CENTRE: model.centre, arrays.WHITENING_ROOTS: model.roots},
            {"normalised": self.metric == "cosine"},
        )
