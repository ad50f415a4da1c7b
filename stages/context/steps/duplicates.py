"""Stage: set copies aside, since they predict each other perfectly."""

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
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.context import (
    COPY_OF,
    ROSTER,
    ROSTER_HASH,
    SIGNATURE,
    WORKING_SIZE,
)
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
    outputs: ClassVar[tuple[ArraySpec, ...]] = (COPY_OF, ROSTER, ROSTER_HASH)

    similarity: Annotated[
        float, Field(gt=0, description="Correlation of copies; above 1 keeps all.")
    ] = 0.9

    def run(self, ctx: StageContext) -> Table:
        hog = ctx.table("hog")
        units = spans(hog.rows(WORKING_SIZE), _SPAN)
        copies = ctx.map("copies", partial(self._find_copies, hog), units, span=_SPAN)
        roster = ctx.once("roster", partial(_roster, hog, copies))
        if (usable := roster.rows(ROSTER)) <= MIN_PREDICTORS:
            raise UsageError(
                f"Context prediction needs at least {MIN_PREDICTORS + 1} different images, each "
                f"with some texture and both sides of 80 pixels or more, and found {usable} "
                f"(after setting aside {copies.total('copies'):.0f} copies).",
                "Add images, ideally 50 or more that show the same kinds of object, "
                "or use `--method lod`.",
            )
        return roster

    def _find_copies(self, hog: Table, images: range) -> TaskOutput:
        """Of two copies, the one whose key has the lower hash is the original."""
        codes = np.stack(hog.per_image(SIGNATURE, images))
        plain, mirrored = signatures(codes), signatures(mirror(codes))
        own_hash = np.stack(hog.per_image(HASHES, images))[:, 0]
        original, lowest = np.full(len(images), -1), own_hash.copy()
        for block, unit in enumerate(hog):
            others, hashes = signatures(unit.read(SIGNATURE)).T, unit.read(HASHES)[:, 0]
            alike = np.maximum(plain @ others, mirrored @ others) >= self.similarity
            for row, other in np.argwhere(alike):
                if hashes[other] < lowest[row]:
                    original[row], lowest[row] = block * hog.span + other, hashes[other]
        return TaskOutput({COPY_OF: original}, {"copies": (original >= 0).sum()})


def signatures(codes: Array) -> NDArray[np.float32]:
    """Return (image, 1984) of unit length, or 0 for a blank.

    Each channel loses its mean over the image, so that images which are merely busy, or striped
    the same way, do not look alike.
    """
    features = decode(codes)
    return l2_normalise(
        (features - features.mean(axis=(1, 2), keepdims=True)).reshape(len(codes), -1)
    )


def _roster(hog: Table, copies: Table) -> TaskOutput:
    hashes = hog.read(HASHES)[:, 0]
    usable = np.flatnonzero(hog.read(WORKING_SIZE).all(axis=1) & (copies.read(COPY_OF) < 0))
    roster = usable[np.argsort(hashes[usable], kind="stable")]
    return TaskOutput({ROSTER: roster, ROSTER_HASH: hashes[roster]}, {"images": len(roster)})
