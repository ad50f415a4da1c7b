"""Stage: the random patches from which clusters start."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.pyramid import CODES, PATCH, Level, Place
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.context import SEED_PATCH, SEED_PLACE
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_IMAGES = 256
_LEVEL_STEP = 4
_BOX = PATCH + 2
_MAX_COVER = 0.6
_TAPS = np.exp(-0.5 * ((np.arange(PATCH) - (PATCH - 1) / 2) / (_BOX / 3)) ** 2)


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
        collection = Collection.of(ctx)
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


def sample_patches(
    levels: Sequence[Level], count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return up to `count` patches as (patch, 3): level, x and y.

    On every fourth level, eight candidates are drawn per patch-sized area, with probability
    proportional to the squared gradient near their centre. A candidate is dropped if an earlier one
    covers more than 0.6 of it. The result is a uniform sample of the remaining candidates.
    """
    candidates = [
        (index, x, y)
        for index in range(0, len(levels), _LEVEL_STEP)
        for x, y in _draw(levels[index], rng)
    ]
    chosen = rng.permutation(len(candidates))[:count]
    return np.array(candidates, dtype=np.int64).reshape(-1, 3)[chosen]


def _draw(level: Level, rng: np.random.Generator) -> NDArray[np.int64]:
    corners = level.corners()
    if not len(corners):
        return corners
    windows = sliding_window_view(level.texture, (PATCH, PATCH))[corners[:, 1], corners[:, 0]]
    energy = windows @ _TAPS @ _TAPS
    rows, columns = level.shape
    draws = 8 * (rows + 2) * (columns + 2) // _BOX**2
    drawn = corners[rng.choice(len(corners), draws, p=energy / energy.sum())]
    shared = np.maximum(_BOX - np.abs(drawn[:, None] - drawn), 0).prod(axis=-1)
    covers = shared > _MAX_COVER * _BOX**2
    kept = np.ones(draws, dtype=bool)
    for draw in range(draws):
        if kept[draw]:
            kept[draw + 1 :] &= ~covers[draw, draw + 1 :]
    return np.asarray(drawn[kept])
