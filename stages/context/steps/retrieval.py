"""Stage: each seed's nearest neighbours, one per image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.retrieval import best_windows, keep_top
from findling.stages.context.stored import Collection, Pyramids, read_whitening
from findling.stages.context.verification import MIN_PREDICTORS
from findling.stages.kernels.context.windows import HALF
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_IMAGES = 32
_MERGED_AT_ONCE = 32
_NO_HIT = np.finfo(np.float32).min


@dataclass(frozen=True)
class Retrieval(Stage):
    """Search every position, scale and mirror of every image for every seed."""

    name: ClassVar[str] = "retrieval"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates", "whitening", "seeds")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (arrays.HIT_SCORE, arrays.HIT_PLACE)

    hits: Annotated[
        int | None, Field(gt=MIN_PREDICTORS, description="Images a seed; by default 64 to 200.")
    ] = None
    mirrors: Annotated[bool, Field(description="Whether a patch may match a mirror image.")] = True

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        # Whitening a window costs as much as scoring it against HALF / 2 seeds.
        return Growth(
            images / sample * (sizes.seeds(images) + HALF / 2) / (sizes.seeds(sample) + HALF / 2)
        )

    def run(self, ctx: StageContext) -> Table:
        collection = Collection(ctx.table("hog"), ctx.table("duplicates"))
        seeds, whitening = ctx.table("seeds"), ctx.table("whitening")
        others = min(self.hits or sizes.hits(len(collection)), len(collection)) - 1
        search = partial(self._search, collection, seeds, whitening)
        found = ctx.map("search", search, spans(len(collection), _UNIT_IMAGES), scratch=True)
        depth = 0
        while len(found) > _MERGED_AT_ONCE:
            depth += 1
            groups = spans(len(found), _MERGED_AT_ONCE)
            found = ctx.map(f"merge{depth}", partial(_merge, found, others), groups, scratch=True)
        return ctx.once("hits", partial(_finish, found, others, seeds, whitening))

    def _search(
        self, collection: Collection, seeds: Table, model: Table, positions: range
    ) -> TaskOutput:
        whitening, pyramids = read_whitening(model), Pyramids(collection.hog)
        detectors = whitening.detectors(seeds.read(arrays.SEED_PATCH))
        seed_images = seeds.read(arrays.SEED_PLACE)[:, 0]
        scores = np.empty((len(seed_images), len(positions)), dtype=np.float32)
        places = np.empty((*scores.shape, 5), dtype=np.int32)
        for column, image in enumerate(collection.images(positions)):
            best = best_windows(pyramids.whole(image), whitening, detectors, mirrors=self.mirrors)
            scores[:, column] = np.where(seed_images == image, _NO_HIT, best[0])
            places[:, column, 0], places[:, column, 1:] = image, best[1]
        return TaskOutput({arrays.FOUND_SCORE: scores, arrays.FOUND_PLACE: places})


def _merge(found: Table, count: int, units: range) -> TaskOutput:
    seeds = found[0].metadata.shapes[arrays.FOUND_SCORE.name][0]
    scores, places = np.empty((seeds, 0), np.float32), np.empty((seeds, 0, 5), np.int32)
    for unit in units:
        scores = np.concatenate([scores, found[unit].read(arrays.FOUND_SCORE)], axis=1)
        places = np.concatenate([places, found[unit].read(arrays.FOUND_PLACE)], axis=1)
        scores, places = keep_top(scores, places, count)
    return TaskOutput({arrays.FOUND_SCORE: scores, arrays.FOUND_PLACE: places})


def _finish(found: Table, count: int, seeds: Table, whitening: Table) -> TaskOutput:
    best = _merge(found, count, range(len(found))).arrays
    scores, places = best[arrays.FOUND_SCORE], best[arrays.FOUND_PLACE]
    embedded = read_whitening(whitening).embed(seeds.read(arrays.SEED_PATCH))
    return TaskOutput(
        {
            arrays.HIT_SCORE: np.column_stack([np.vecdot(embedded, embedded), scores]),
            arrays.HIT_PLACE: np.concatenate(
                [seeds.read(arrays.SEED_PLACE)[:, None], places], axis=1
            ),
        }
    )
