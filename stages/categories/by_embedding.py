"""Groups objects by appearance: finds groups in a sample, then assigns every object."""

from abc import abstractmethod
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.categories.clustering import Groups, Vectors
from findling.stages.categories.stage import CategoryStage
from findling.stages.protocol import StageContext, Table, TaskOutput, Unit, spans
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.records import Stats
from findling.storage_schemas.schemas import categories as stored
from findling.storage_schemas.schemas.common import EMBEDDING, OBJECT_COUNT, SCORE
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array, offsets

FROM_ONE_IMAGE = 8
"""The most that an image adds to the sample, unless there are too few images to fill it."""

Cosine = Annotated[float, Field(gt=0, le=1)]


class CategoriesByEmbedding(CategoryStage):
    """Find groups among the confident objects, and give each object the one that it fits."""

    supports_inference = True
    outputs = (stored.GROUP_CENTRES, stored.GROUP_REACH, *stored.CATEGORY_ID_ARRAYS)

    count: Annotated[
        int, Field(ge=0, description="How many categories to make; 0 finds that out.")
    ] = 0
    fit: Annotated[
        Cosine, Field(description="Least cosine to its group's centre; others are uncategorised.")
    ] = 0.5
    smallest: Annotated[int, Field(ge=2, description="Fewest sampled objects in a group.")] = 2
    sample_objects: Annotated[
        int, Field(ge=1, le=8000, description="Objects in which the groups are found.")
    ] = 4000
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def min_sampled_score(self, ctx: StageContext) -> float:
        return ctx.label_score

    @abstractmethod
    def find_centres(self, ctx: StageContext, sample: Table) -> Table:
        """Run the round "centres", which calls `read_sample` and `store_groups`."""

    def read_sample(self, sample: Table) -> tuple[Vectors, Array]:
        """Return embeddings of unit length, and the id of each one's image."""
        chosen = np.argsort(sample.read(stored.SAMPLE_ORDER))[: self.sample_objects]
        images = sample.read(stored.SAMPLE_IMAGE_ID)[chosen]
        return l2_normalise(sample.read(EMBEDDING)[chosen]), images

    def store_groups(self, groups: Groups, sampled: Array, stats: Stats) -> TaskOutput:
        arrays = {stored.GROUP_CENTRES: groups.centres, stored.GROUP_REACH: groups.reach}
        counts = {"groups": len(groups.centres), "sampled_objects": len(sampled)}
        return TaskOutput(arrays, {**counts, **stats})

    def group(self, ctx: StageContext) -> Table:
        objects = ctx.table("objects")
        if ctx.frozen:
            model = ctx.keep("centres")[0]
        else:
            units = spans(objects.rows(OBJECT_COUNT), objects.span)
            draw = partial(_sample, self, self.min_sampled_score(ctx), ctx.images, objects)
            sample = ctx.map("sample", draw, units, scratch=True)
            model = self.find_centres(ctx, sample)[0]
        return ctx.map(
            "groups",
            partial(_assign, model),
            list(objects),
            span=objects.span,
            depends_on=lambda unit: [unit.metadata.digest, model.metadata.digest],
        )


def _sample(
    stage: CategoriesByEmbedding, label_score: float, images: Table, objects: Table, ids: range
) -> TaskOutput:
    """Draw from the confident objects, and from each image's best, confident or not."""
    unit = objects[ids.start // objects.span]
    starts, scores = offsets(unit.read(OBJECT_COUNT)), unit.read(SCORE)
    share = stage.sample_objects / images.total("ok")
    most = max(FROM_ONE_IMAGE, round(share))
    rows, draws = [np.zeros(0, np.int64)], [np.zeros(0)]
    for key, start, stop in zip(key_hashes(images, ids), starts, starts[1:], strict=False):
        random = generator(key, stage.seed)
        if stop > start and random.random() < share:
            confident = max(int((scores[start:stop] >= label_score).sum()), 1)
            rows.append(start + random.permutation(confident)[:most])
            draws.append(random.random(len(rows[-1])))
    chosen = np.concatenate(rows)
    return TaskOutput(
        {
            EMBEDDING: unit.read(EMBEDDING)[chosen],
            stored.SAMPLE_ORDER: np.concatenate(draws),
            stored.SAMPLE_IMAGE_ID: ids.start + np.searchsorted(starts, chosen, "right") - 1,
        }
    )


def _assign(model: Unit, objects: Unit) -> TaskOutput:
    groups = Groups(model.read(stored.GROUP_CENTRES), model.read(stored.GROUP_REACH))
    numbers = groups.assign(objects.read(EMBEDDING))
    return TaskOutput({stored.GROUP: numbers}, {"ungrouped": (numbers < 0).sum()})
