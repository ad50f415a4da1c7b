"""Embed a search query for context prediction, which indexes each object by one square patch."""

import math

import numpy as np
from PIL import Image

from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context.features import Hog
from findling.stages.context.pyramid import PATCH_PIXELS, mirror, pyramid
from findling.stages.context.tokens import token_levels
from findling.stages.context.whitening import Whitening
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.context import TOKEN_PROJECTION
from findling.storage_schemas.schemas.spec import Array

SIDE = 200
"""The box is resized to this many pixels squared, so its smallest patches span about 2/5 of it."""


def context_query(snapshot: Snapshot, picture: Image.Image, box: Box | None) -> Array:
    """Return (patch, 1984): the embeddings of the box's textured patches and of their mirrors."""
    if box is None:
        raise UsageError(
            "--method context cannot find the objects of an image that is not in its store.",
            "Say what to search for with --box.",
        )
    aspect = math.sqrt((box[2] - box[0]) / (box[3] - box[1]))
    width = round(min(max(SIDE * aspect, PATCH_PIXELS), SIDE**2 / PATCH_PIXELS))
    inside = picture.resize((width, round(SIDE**2 / width)), Image.Resampling.BILINEAR, box)
    levels = pyramid(inside)
    if tokeniser := Hog(**snapshot.record.settings["hog"]).tokeniser:
        projection = snapshot.table("hog", "projection").read(TOKEN_PROJECTION)
        levels = token_levels(tokeniser(picture.crop(box))[:, :, 0], projection, inside.size)
    patches = [level.patch(x, y).codes for level in levels for x, y in level.corners()]
    return Whitening.read(snapshot.table("whitening")).embed(
        np.array([*patches, *map(mirror, patches)])
    )
