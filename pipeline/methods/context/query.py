"""Describes a box for context prediction, whose objects are each known by one square patch."""

import math

import numpy as np
from PIL import Image

from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context.pyramid import PATCH_PIXELS, mirror, pyramid
from findling.stages.context.stored import read_whitening
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.spec import Array

SIDE = 200
"""The box is scaled to this side squared, so the smallest patches are two fifths of it across."""


def context_query(snapshot: Snapshot, picture: Image.Image, box: Box | None) -> Array:
    """Return every textured patch of the box, both ways round: about 2,000."""
    if box is None:
        raise UsageError(
            "--method context cannot find the objects of an image that is not in its store.",
            "Say what to search for with --box.",
        )
    aspect = math.sqrt((box[2] - box[0]) / (box[3] - box[1]))
    width = round(min(max(SIDE * aspect, PATCH_PIXELS), SIDE**2 / PATCH_PIXELS))
    inside = picture.resize((width, round(SIDE**2 / width)), Image.Resampling.BILINEAR, box)
    patches = [level.patch(x, y).codes for level in pyramid(inside) for x, y in level.corners()]
    return read_whitening(snapshot.table("whitening")).embed(
        np.array([*patches, *map(mirror, patches)])
    )
