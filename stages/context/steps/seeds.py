"""Stage: the random patches from which clusters start."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.pyramid import CODES, Place
from findling.stages.context.sampling import sample_patches
from findling.stages.context.stored import Collection, Purpose
from findling.stages.kernels.context.windows import PATCH
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.context import SEED_PATCH, SEED_PLACE
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_IMAGES = 256


@dataclass(frozen=True)
class Seeds(Stage):
    """Sample patches at several scales, favouring strong edges."""

    name: ClassVar[str] = "seeds"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (SEED_PLACE, SEED_PATCH)

    count: Annotated[
        int | None, Field(ge=1, description="By default 1,000 to 11,000, at most 8 an image.")
    ] = None
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def run(self, ctx: StageContext) -> Table:
        collection = Collection(ctx.table("hog"), ctx.table("duplicates"))
        count = self.count or sizes.seeds(len(collection))
        units = spans(min(count, len(collection)), _UNIT_IMAGES)
        seeds = ctx.map("patches", partial(self._sample, collection, count), units)
        if not seeds.rows(SEED_PLACE):
            raise UsageError(
                "No image has a patch with enough texture to start a cluster from.",
                "Use `--method lod`, or raise `seeds.count` so that more images are tried.",
            )
        return seeds

    def _sample(self, collection: Collection, count: int, positions: range) -> TaskOutput:
        each, extra = divmod(count, len(collection))
        places, patches = [], []
        drawn = collection.draw(positions, self.seed, Purpose.SEEDS)
        for position, (image, levels, rng) in zip(positions, drawn, strict=True):
            for level, x, y in sample_patches(levels, each + (position < extra), rng).tolist():
                places.append(Place(image, level, x, y))
                patches.append(levels[level].patch(x, y).codes.copy())
        return TaskOutput(
            {
                SEED_PLACE: np.array(places, dtype=np.int32).reshape(-1, len(Place._fields)),
                SEED_PATCH: np.array(patches, dtype=np.uint8).reshape(-1, PATCH, PATCH, CODES),
            },
            {"seeds": len(places)},
        )
