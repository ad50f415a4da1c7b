"""Stage: looks closer at each image, in tiles for small objects and in crops for their kinds."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.ingest.reading import SourceImages
from findling.stages.instances import Instances
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features
from findling.stages.lod.incremental import UNFINISHED, PerImageTask, map_incrementally
from findling.stages.lod.pyramid import Pyramid, Scale, begin_whole
from findling.stages.lod.scale import read_scale
from findling.stages.lod.stored import TOKEN_LEVELS, pack_candidates, unpack_candidates
from findling.stages.lod.tiles import Size, sides_in_patches, tile_side, zoom
from findling.stages.lod.tuning import tuned_head
from findling.stages.protocol import Array, Arrays, Stage, StageContext, Table, Unit
from findling.storage_schemas.errors import SourceFileError
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, GEOMETRY, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise

CROP_SHARE = 0.6
"""Of a small object's embedding, the most that comes from its crop."""
SMALL_PATCHES, LARGE_PATCHES = 2.5, 5
"""Between these sides, in patches of the whole picture, the crop's share falls to nothing."""
CROP_CONFIDENCE = 0.1
"""A weaker candidate is seldom exported, so it gets no crop unless it is its image's best."""
MIN_UNITS = 16
"""Tiles take long, so a small collection is cut into at least this many tasks if it can be."""

SPECS = (*stored.CANDIDATE_ARRAYS, stored.CANDIDATE_CROP, stored.IMAGE_DEPTH)

log = logging.getLogger("findling")


class Candidates(Stage):
    """Add the candidates of each image's tiles, merge them, and embed the small ones' crops."""

    name = "candidates"
    version = 4
    supports_inference = True
    inputs = ("catalog", "features", "scale", "tuning", "teaching")
    outputs = (stored.CANDIDATE_COUNT, stored.CANDIDATE_BYTE_COUNT, *SPECS, stored.MADE_FROM)

    max_objects: Annotated[
        int, Field(ge=1, le=20_000, description="The most candidates that an image keeps.")
    ] = 3000

    def run(self, ctx: StageContext) -> Table:
        closer = CloserLook.of(ctx.table, ctx.stage(Features).detector(), self.max_objects)
        scale, tuned = closer.scale, closer.detector.tuned_head
        # The path holds the hash of the features' settings.
        models = [ctx.table("features", "backbone")[0].metadata.path, scale]
        if isinstance(tuned, Unit):
            models.append(tuned.metadata.digest)
        compute = partial(_look, closer, SourceImages.of(ctx))
        task = PerImageTask(compute, SPECS, ctx.images, HASHES, repr(models))
        span = BLOCK_IMAGES
        while (scale.depth or tuned) and span > 1 and span * MIN_UNITS > ctx.images.rows(HASHES):
            span //= 2
        found = map_incrementally(ctx, "candidates", task, span)
        if unfinished := int(found.total("unfinished_images")):
            log.warning("%d images could not be read for a closer look. Resume later.", unfinished)
        return found


@dataclass(frozen=True)
class CloserLook:
    detector: Detector
    scale: Scale
    max_objects: int
    is_taught: bool = False

    @classmethod
    def of(cls, table: Callable[[str], Table], detector: Detector, most: int) -> "CloserLook":
        """Take the scale and the head from the stages' results. Labels come first."""
        taught = tuned_head(table("teaching"))
        detector = replace(detector, tuned_head=taught or tuned_head(table("tuning")))
        return cls(
            detector, read_scale(table("teaching" if taught else "scale")), most, bool(taught)
        )

    def shorter_side(self, whole: Instances, size: Size) -> int:
        """Return the pixels that a picture's shorter side needs, or 0 if it needs no look."""
        if not min(size):
            return 0
        if self.scale.is_giant(size):
            return min(size)
        depth = self.scale.depth_of(size)
        is_wanted = depth or self.detector.tuned_head or _wants_crop(whole, size).any()
        return round(self.detector.shorter_side * max(zoom(depth), 1.5)) if is_wanted else 0

    def look(self, whole: Instances, picture: Picture | None) -> Arrays:
        """Return an image's `SPECS`, given the candidates that a view of all of it found."""
        found, depth = whole, 0
        if picture:
            pyramid, depth = Pyramid(self.detector, picture), self.scale.depth_of(picture.size)
            if self.scale.is_giant(picture.size):
                depth = max(depth, pyramid.own_depth(whole))
            # Where the objects are tiny, the first head's view of the whole is as good.
            if self.is_taught or (self.detector.tuned_head and depth < 2):
                whole = begin_whole(self.detector, picture)().candidates
            found = pyramid.find(whole, depth)
        found = found[: self.max_objects]
        crops = np.zeros_like(found.embeddings)
        if picture:
            wanted = _wants_crop(found, picture.size)
            crops[wanted] = self.detector.embed_crops(picture, found.boxes[wanted])
        return {
            **pack_candidates(found),
            stored.CANDIDATE_CROP: quantise(crops, TOKEN_LEVELS),
            stored.IMAGE_DEPTH: np.array(depth),
        }


def crop_shares(boxes: Array, size: Size) -> Array:
    sides = sides_in_patches(boxes, tile_side(size, 0))
    smallness = (LARGE_PATCHES - sides) / (LARGE_PATCHES - SMALL_PATCHES)
    return np.asarray(CROP_SHARE * smallness.clip(0, 1))


def with_crops(tokens: Array, crops: Array, boxes: Array, size: Size) -> Array:
    """Return (n, channel) embeddings of unit length: the smaller a box, the more of its crop."""
    shares = (crop_shares(boxes, size) * crops.any(axis=1))[:, None]
    return l2_normalise((1 - shares) * l2_normalise(tokens) + shares * l2_normalise(crops))


def _wants_crop(found: Instances, size: Size) -> Array:
    is_likely = (found.scores >= CROP_CONFIDENCE) | (np.arange(len(found)) == 0)
    return np.asarray(is_likely & (crop_shares(found.boxes, size) > 0))


def _look(
    closer: CloserLook, source: SourceImages, ids: range, rows: Sequence[int]
) -> Iterator[Arrays]:
    images = source.images.each_image((GEOMETRY, *stored.CANDIDATE_ARRAYS), ids)
    wholes = [unpack_candidates(images[row]) for row in rows]
    sizes = [(int(images[row][GEOMETRY][0]), int(images[row][GEOMETRY][1])) for row in rows]
    sides = np.array(list(map(closer.shorter_side, wholes, sizes)))
    pixels = source.read(ids.start + np.array(rows)[sides > 0], sides[sides > 0])
    for whole, size, side in zip(wholes, sizes, sides, strict=True):
        image = next(pixels) if side else None
        if isinstance(image, SourceFileError):
            yield {**closer.look(whole, None), stored.MADE_FROM: np.array(UNFINISHED, np.uint64)}
        else:
            yield closer.look(whole, Picture(image, size) if image else None)
