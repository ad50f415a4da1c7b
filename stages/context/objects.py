"""Stages that regroup the clusters' members by image, as the objects that all methods share."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from findling.stages.categories.stage import CategoryStage
from findling.stages.context.growth import patches_at
from findling.stages.context.hog import Pyramids
from findling.stages.context.pyramid import as_places
from findling.stages.context.whitening import Whitening
from findling.stages.instances import Instances
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.categories import CATEGORY_ID_ARRAYS, GROUP
from findling.storage_schemas.schemas.common import (
    BOX,
    GEOMETRY,
    OBJECT_ARRAYS,
    OBJECT_COUNT,
)
from findling.storage_schemas.schemas.encodings import unpack_masks
from findling.storage_schemas.schemas.spec import ArraySpec, pack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

HALF_SCORE = 200.0
"""The verification score that becomes an object score of ½."""

MAX_OBJECTS = 100


@dataclass(frozen=True)
class ContextObjects(Stage):
    """Give each image the members that were verified in it, best first."""

    name: ClassVar[str] = "objects"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "whitening", "clusters")
    outputs: ClassVar[tuple[ArraySpec, ...]] = OBJECT_ARRAYS

    def run(self, ctx: StageContext) -> Table:
        hog = ctx.table("hog")
        span = span_for(hog.rows(GEOMETRY))
        collect = partial(_objects, hog, ctx.table("whitening"), ctx.table("clusters"))
        return ctx.map("objects", collect, spans(hog.rows(GEOMETRY), span), span=span)


@dataclass(frozen=True)
class ContextCategories(CategoryStage):
    """Give each object the category of its cluster."""

    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("hog", "clusters", "objects")
    outputs: ClassVar[tuple[ArraySpec, ...]] = CATEGORY_ID_ARRAYS

    def group(self, ctx: StageContext) -> Table:
        objects = ctx.table("objects")
        units = spans(objects.rows(OBJECT_COUNT), objects.span)
        label = partial(_groups, ctx.table("clusters"))
        return ctx.map("groups", label, units, span=objects.span)


def _members_by_image(clusters: Table, images: range) -> list[NDArray[np.int64]]:
    """Return the rows of each image's members, best first. Ties go to the better category."""
    image_ids = clusters.read(arrays.FIND_PLACE)[:, 0]
    order = np.argsort(-clusters.read(arrays.FIND_SCORE), kind="stable")
    return [order[image_ids[order] == image][:MAX_OBJECTS] for image in images]


def _objects(hog: Table, model: Table, clusters: Table, images: range) -> TaskOutput:
    pyramids, whitening = Pyramids(hog), Whitening.read(model)
    places, scores, _, boxes, shapes, bits = (clusters.read(spec) for spec in arrays.FINDS)
    masks = unpack_masks(shapes, bits)
    sizes = hog.per_image(GEOMETRY, images)
    each = []
    for image, rows, size in zip(images, _members_by_image(clusters, images), sizes, strict=True):
        scale = size[:2] / np.maximum(pyramids.working_size(image), 1)
        found = Instances(
            boxes=np.rint(boxes[rows] * np.tile(scale, 2)),
            scores=scores[rows] / (scores[rows] + HALF_SCORE),
            masks=[masks[row] for row in rows],
            embeddings=whitening.embed(patches_at(pyramids, as_places(places[rows]))),
        )
        each.append(found.to_arrays())
    packed = pack(each)
    return TaskOutput(packed, {"objects": len(packed[BOX])})


def _groups(clusters: Table, images: range) -> TaskOutput:
    rows = np.concatenate(_members_by_image(clusters, images))
    return TaskOutput({GROUP: clusters.read(arrays.FIND_CATEGORY)[rows]})
