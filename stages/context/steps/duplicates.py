"""Stage: exclude near-duplicate images, which would predict each other perfectly."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.context.pyramid import decode, mirror
from findling.stages.context.verification import MIN_PREDICTORS
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_SPAN = 4096


@dataclass(frozen=True)
class Duplicates(Stage):
    """List the images to work on: those with texture, less resized, resaved or mirrored copies."""

    name: ClassVar[str] = "duplicates"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (arrays.COPY_OF, arrays.ROSTER, arrays.ROSTER_HASH)

    similarity: Annotated[
        float, Field(gt=0, description="Correlation of copies; above 1 keeps all.")
    ] = 0.9

    def run(self, ctx: StageContext) -> Table:
        hog = ctx.table("hog")
        units = spans(hog.rows(arrays.WORKING_SIZE), _SPAN)
        copies = ctx.map("copies", partial(self._find_copies, hog), units, span=_SPAN)
        roster = ctx.once("roster", partial(_roster, hog, copies))
        if (usable := roster.rows(arrays.ROSTER)) <= MIN_PREDICTORS:
            raise UsageError(
                f"Context prediction needs at least {MIN_PREDICTORS + 1} different images, each "
                f"with some texture and both sides of 80 pixels or more, and found {usable} "
                f"(after setting aside {copies.total('copies'):.0f} copies).",
                "Add images, ideally 50 or more that show the same kinds of object, "
                "or use `--method lod`.",
            )
        return roster

    def _find_copies(self, hog: Table, images: range) -> TaskOutput:
        """Find each image's original: the near-duplicate whose key has the lowest hash."""
        codes = np.stack(hog.per_image(arrays.SIGNATURE, images))
        plain, mirrored = signatures(codes), signatures(mirror(codes))
        own_hash = np.stack(hog.per_image(HASHES, images))[:, 0]
        original, lowest = np.full(len(images), -1), own_hash.copy()
        for block, unit in enumerate(hog):
            others, hashes = signatures(unit.read(arrays.SIGNATURE)).T, unit.read(HASHES)[:, 0]
            alike = np.maximum(plain @ others, mirrored @ others) >= self.similarity
            for row, other in np.argwhere(alike):
                if hashes[other] < lowest[row]:
                    original[row], lowest[row] = block * hog.span + other, hashes[other]
        return TaskOutput({arrays.COPY_OF: original}, {"copies": (original >= 0).sum()})


def signatures(codes: Array) -> NDArray[np.float32]:
    """Turn whole-image HOG codes into (image, 1984) unit vectors, or zeros for a blank image.

    Each channel's mean over the image is subtracted, so that images which are merely busy, or
    striped the same way, do not look alike.
    """
    features = decode(codes)
    return l2_normalise(
        (features - features.mean(axis=(1, 2), keepdims=True)).reshape(len(codes), -1)
    )


def _roster(hog: Table, copies: Table) -> TaskOutput:
    hashes = hog.read(HASHES)[:, 0]
    usable = np.flatnonzero(
        hog.read(arrays.WORKING_SIZE).all(axis=1) & (copies.read(arrays.COPY_OF) < 0)
    )
    roster = usable[np.argsort(hashes[usable], kind="stable")]
    return TaskOutput(
        {arrays.ROSTER: roster, arrays.ROSTER_HASH: hashes[roster]}, {"images": len(roster)}
    )
