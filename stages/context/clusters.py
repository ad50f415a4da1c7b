"""The stages that turn verified clusters into categories, and their members into objects."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.categories.stage import CategoryStage
from findling.stages.context import masks
from findling.stages.context.features import Hog
from findling.stages.context.growth import cluster_rows, patches_at, read_clusters
from findling.stages.context.pyramid import Place, Pyramids, as_places
from findling.stages.context.whitening import Whitening
from findling.stages.instances import Instances
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, spans
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.categories import CATEGORY_ID_ARRAYS, GROUP
from findling.storage_schemas.schemas.common import BOX, GEOMETRY, OBJECT_ARRAYS, OBJECT_COUNT
from findling.storage_schemas.schemas.encodings import unpack_masks
from findling.storage_schemas.schemas.spec import Array, Arrays, Integers, pack

HALF_SCORE = 200.0
"""The verification score that becomes an object score of ½."""
MAX_OBJECTS = 100
_MIN_MEMBERS = 2
_COPIED = (
    arrays.CLUSTER_SEED,
    arrays.CLUSTER_HITS,
    arrays.MEMBER_HIT,
    arrays.MEMBER_SCORE,
    arrays.CLUSTER_SCORE,
)


class Clusters(Stage):
    """Make a category of each cluster that does not repeat a better one."""

    name = "clusters"
    version = 1
    inputs = ("verification",)
    outputs = (*_COPIED, arrays.CLUSTER_ROW, arrays.CLUSTER_CATEGORY, *arrays.FINDS)

    overlap: Annotated[
        float, Field(ge=0, le=1, description="Hits that overlap more are the same.")
    ] = 0.2
    shared: Annotated[
        int, Field(ge=0, description="Clusters that share more hits are the same.")
    ] = 12
    exclusive: Annotated[
        bool, Field(description="Whether members that overlap yield to the best of them.")
    ] = False

    def run(self, ctx: StageContext) -> Table:
        return ctx.once("ranking", partial(self._rank, ctx.table("verification")))

    def _rank(self, grown: Table) -> TaskOutput:
        order = np.argsort(-grown.read(arrays.CLUSTER_SCORE), kind="stable")
        scores, rows = grown.read(arrays.MEMBER_SCORE)[order], cluster_rows(grown)[order]
        viable = np.flatnonzero((scores > 0).sum(axis=1) >= _MIN_MEMBERS)
        regions = map(masks.hit_regions, read_clusters(grown, rows[viable]))
        originals = np.fromiter(masks.find_originals(regions, self.overlap, self.shared), dtype=int)
        kept = viable[originals == np.arange(len(viable))]
        if self.exclusive:
            scores[kept] = masks.suppress(
                read_clusters(grown, rows[kept]), scores[kept], self.overlap
            )
            kept = kept[(scores[kept] > 0).any(axis=1)]
        categories = np.full(len(rows), -1)
        categories[kept] = np.arange(len(kept))
        return TaskOutput(
            {
                **{spec: grown.read(spec)[order] for spec in _COPIED},
                arrays.MEMBER_SCORE: scores,
                arrays.CLUSTER_ROW: rows,
                arrays.CLUSTER_CATEGORY: categories,
                **_finds(grown, rows[kept], scores[kept]),
            },
            {"clusters": len(rows), "categories": len(kept)},
        )


def _finds(grown: Table, rows: Array, member_scores: Array) -> Arrays:
    places, scores, categories, boxes, shapes, bits = [], [], [], [], [], [np.zeros(0, np.uint8)]
    for category, cluster in enumerate(read_clusters(grown, rows)):
        for member in cluster.best_members():
            if member_scores[category, cluster.members.index(member)] > 0:
                place = cluster.hits[member.hit]
                box, cells = masks.box_and_mask(place, masks.member_mask(place, member.maps))
                places.append(place)
                scores.append(member.score)
                categories.append(category)
                boxes.append(box)
                shapes.append(cells.shape)
                bits.append(np.packbits(cells))
    return {
        arrays.FIND_PLACE: np.array(places, dtype=np.int32).reshape(-1, 5),
        arrays.FIND_SCORE: np.array(scores),
        arrays.FIND_CATEGORY: np.array(categories, dtype=np.int32),
        arrays.FIND_BOX: np.array(boxes).reshape(-1, 4),
        arrays.FIND_MASK_SHAPE: np.array(shapes, dtype=np.int32).reshape(-1, 2),
        arrays.FIND_MASK_BITS: np.concatenate(bits),
    }


class ContextObjects(Stage):
    """Give each image the members that were verified in it, best first."""

    name = "objects"
    version = 1
    inputs = ("hog", "whitening", "clusters")
    outputs = OBJECT_ARRAYS

    def run(self, ctx: StageContext) -> Table:
        hog = ctx.table("hog")
        span = span_for(hog.rows(GEOMETRY))
        has_tokens = ctx.stage(Hog).features == "dinov2"
        collect = partial(_objects, hog, has_tokens, ctx.table("whitening"), ctx.table("clusters"))
        return ctx.map("objects", collect, spans(hog.rows(GEOMETRY), span), span=span)


class ContextCategories(CategoryStage):
    """Give each object the category of its cluster."""

    version = 2
    inputs = ("hog", "clusters", "objects")
    outputs = CATEGORY_ID_ARRAYS

    def group(self, ctx: StageContext) -> Table:
        objects = ctx.table("objects")
        units = spans(objects.rows(OBJECT_COUNT), objects.span)
        label = partial(_groups, ctx.table("clusters"))
        return ctx.map("groups", label, units, span=objects.span)


def _members_by_image(clusters: Table, images: range) -> list[Integers]:
    """Return the rows of each image's members, best first. Ties go to the better category."""
    image_ids = clusters.read(arrays.FIND_PLACE)[:, 0]
    order = np.argsort(-clusters.read(arrays.FIND_SCORE), kind="stable")
    return [order[image_ids[order] == image][:MAX_OBJECTS] for image in images]


def _objects(
    hog: Table, has_tokens: bool, model: Table, clusters: Table, images: range
) -> TaskOutput:
    pyramids, whitening = Pyramids(hog), Whitening.read(model)
    places, scores, _, boxes, shapes, bits = (clusters.read(spec) for spec in arrays.FINDS)
    cells, boxes = unpack_masks(shapes, bits), boxes.copy()
    sizes = hog.per_image(GEOMETRY, images)
    each = []
    for image, rows, size in zip(images, _members_by_image(clusters, images), sizes, strict=True):
        for row in rows if has_tokens else ():
            (finest,) = pyramids.levels([Place(image, 0, 0, 0)])
            boxes[row], cells[row] = masks.on_foreground(boxes[row], cells[row], finest)
        scale = size[:2] / np.maximum(pyramids.working_size(image), 1)
        found = Instances(
            boxes=np.rint(boxes[rows] * np.tile(scale, 2)),
            scores=scores[rows] / (scores[rows] + HALF_SCORE),
            masks=[cells[row] for row in rows],
            embeddings=whitening.embed(patches_at(pyramids, as_places(places[rows]))),
        )
        each.append(found.to_arrays())
    packed = pack(each)
    return TaskOutput(packed, {"objects": len(packed[BOX])})


def _groups(clusters: Table, images: range) -> TaskOutput:
    rows = np.concatenate(_members_by_image(clusters, images))
    return TaskOutput({GROUP: clusters.read(arrays.FIND_CATEGORY)[rows]})
