"""Stage: each image's candidates under their final scores, as the table that all methods share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.lod.calibration import Scorer
from findling.stages.lod.candidates import SPECS, with_crops
from findling.stages.lod.incremental import PerImageTask, map_incrementally
from findling.stages.lod.links import nodes_of
from findling.stages.lod.stored import TOKEN_LEVELS, Found, unpack_candidates
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import span_for
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY, OBJECT_ARRAYS
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Unit


@dataclass(frozen=True)
class Objects(Stage):
    """Score each image's candidates, and keep them best first."""

    name: ClassVar[str] = "objects"
    version: ClassVar[int] = 4
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("features", "candidates", "ranking", "calibration")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*OBJECT_ARRAYS, stored.MADE_FROM)

    least_score: Annotated[
        float, Field(gt=0, lt=1, description="Weaker candidates are not kept.")
    ] = 0.002

    def run(self, ctx: StageContext) -> Table:
        candidates, scorer = ctx.table("candidates"), ctx.table("calibration")[0]
        ranking = ctx.table("ranking") if ctx.has_input("ranking") else None
        # The path holds the hash of all that the calibration was made from.
        models = scorer.metadata.path
        task = _Task(self, ctx.images, candidates, ranking, scorer, hash64(models.encode()))
        span = span_for(candidates.rows(stored.MADE_FROM))
        return map_incrementally(ctx, "objects", task, candidates, models, span)

    def select(self, image: Arrays, scores: Array) -> Found:
        """`image` holds its rows of the candidates' `SPECS`, and of `GEOMETRY`."""
        found, (width, height, _) = unpack_candidates(image), image[GEOMETRY].tolist()
        if not len(found):
            return found
        crops = image[stored.CANDIDATE_CROP]
        embeddings = with_crops(found.embeddings, crops, found.boxes, (width, height))
        boxes = np.rint(found.boxes)
        # An image can have fewer pixels than patches.
        boxes[:, :2] = np.minimum(boxes[:, :2], [width - 1, height - 1])
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
        found = replace(found, boxes=boxes, scores=scores, embeddings=embeddings)
        return found[scores >= self.least_score].best_first()


@dataclass(frozen=True)
class _Task(PerImageTask):
    stage: Objects
    images: Table
    candidates: Table
    ranking: Table | None
    """A frozen run's is of the collection as it was, or absent if it was damaged."""
    scorer: Unit
    salt: int

    @property
    def specs(self) -> Sequence[ArraySpec]:
        return common.BOX, common.SCORE, common.EMBEDDING, common.MASK_SHAPE, common.MASK_BITS

    def fingerprints(self, ids: range) -> Array:
        return np.asarray(
            np.array(self.candidates.per_image(stored.MADE_FROM, ids)) ^ np.uint64(self.salt)
        )

    def compute(self, ids: range, rows: Sequence[int]) -> Iterator[Arrays]:
        scorer, sizes = Scorer.read(self.scorer), self.images.per_image(GEOMETRY, ids)
        images, ranked = self.candidates.each_image((*SPECS, stored.MADE_FROM), ids), []
        if self.ranking and (
            known := ids[: max(self.ranking.rows(stored.MADE_FROM) - ids.start, 0)]
        ):
            specs = (stored.SUPPORT, stored.AFFINITY, stored.MADE_FROM)
            ranked = self.ranking.each_image(specs, known)
        for row in rows:
            image = {**images[row], GEOMETRY: sizes[row]}
            nodes = nodes_of(image)
            if row < len(ranked) and _is_same(ranked[row], image):
                scores = scorer.scores(
                    nodes, ranked[row][stored.SUPPORT], ranked[row][stored.AFFINITY]
                )
            else:
                scores = scorer.scores_of_new(nodes)
            yield self.stage.select(image, scores).to_arrays(TOKEN_LEVELS)


def _is_same(ranked: Arrays, image: Arrays) -> bool:
    has_all = len(ranked[stored.SUPPORT]) == len(image[stored.CANDIDATE_BOX])
    return has_all and bool(ranked[stored.MADE_FROM] == image[stored.MADE_FROM])
