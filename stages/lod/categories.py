"""Stage: categories that stay as the collection grows, with new ones for what does not fit."""

import contextlib
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.categories.by_embedding import (
    CategoriesByEmbedding,
    Cosine,
    read_sample,
    store_groups,
)
from findling.stages.categories.clustering import Groups, find_so_many
from findling.stages.lod.clustering import fit_centres, update_centres
from findling.stages.protocol import StageContext
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.schemas.backbone import BACKBONE
from findling.storage_schemas.schemas.categories import GROUP_CENTRES
from findling.storage_schemas.schemas.common import CATEGORY, HASHES
from findling.storage_schemas.schemas.lod import OBJECT_CLASS
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit


@dataclass(frozen=True)
class Categories(CategoriesByEmbedding):
    """Cluster the confident objects, and give each object the category that it fits.

    In a store that has been taught, an object's category is its class.
    """

    version: ClassVar[int] = 3
    inputs: ClassVar[tuple[str, ...]] = ("labels", "features", "objects")

    fit: Annotated[
        Cosine, Field(description="Least cosine to its group's centre; others are uncategorised.")
    ] = 0.45
    most: Annotated[
        int, Field(ge=1, le=200, description="The most categories, unless `count` is given.")
    ] = 40

    def run(self, ctx: StageContext) -> Table:
        if not ctx.table("labels").total("classes"):
            return super().run(ctx)
        # The clusters and their ids stand as they are, for when the labels are forgotten.
        if all(map(ctx.previous, self.backed_up)):
            for name in self.backed_up:
                ctx.keep(name)
        else:
            self.group_with_ids(ctx)
        objects = ctx.table("objects")
        return ctx.map(
            "categories",
            _taught_classes,
            list(objects),
            span=objects.span,
            depends_on=lambda unit: unit.metadata.digest,
        )

    def find_centres(self, ctx: StageContext, sample: Table) -> Table:
        weights = str(ctx.table("features", "backbone")[0].read(BACKBONE)[0])
        # Centres carry over only within one embedding space, and under the same settings.
        signature = int(fingerprint([asdict(self), weights]), 16)
        stats = {"signature": signature, "ids": ctx.images.rows(HASHES)}
        earlier = ctx.previous("centres")
        # Release 0.1.0 signed none, and its categories are built on as well.
        if self.count or not earlier or earlier.total("signature") not in (signature, 0):
            return ctx.once("centres", partial(self._cluster, sample, None, stats))
        return ctx.once("centres", partial(self._cluster, sample, earlier[0], stats))

    def _cluster(self, sample: Table, earlier: Unit | None, stats: dict[str, int]) -> TaskOutput:
        embeddings, images = read_sample(sample, self.sample_objects)
        if self.count:
            return store_groups(find_so_many(embeddings, self.count, fit=self.fit), images, stats)
        centres = fit_centres(embeddings, self.most, self.fit, self.smallest)
        with contextlib.suppress(DamagedError):  # the ids still follow the majority
            if earlier and (old := earlier.read(GROUP_CENTRES)).shape[1] == centres.shape[1]:
                is_known = images < earlier.metadata.stats.get("ids", np.inf)
                centres = update_centres(old, centres, embeddings, is_known, self.most, self.fit)
        return store_groups(Groups(centres, np.full(len(centres), self.fit, "f4")), images, stats)


def _taught_classes(objects: Unit) -> TaskOutput:
    return TaskOutput({CATEGORY: objects.read(OBJECT_CLASS)})
