"""Stage: exclude near-duplicate images, which would predict each other perfectly."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.context.pyramid import Level, Pyramids, decode, mirror
from findling.stages.context.verification import MIN_PREDICTORS
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, spans
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Floats

_SPAN = 4096


class Duplicates(Stage):
    """List the images to work on: those with texture, less resized, resaved or mirrored copies."""

    name = "duplicates"
    version = 1
    inputs = ("hog",)
    outputs = (arrays.COPY_OF, arrays.ROSTER, arrays.ROSTER_HASH)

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


def signatures(codes: Array) -> Floats:
    """Turn whole-image HOG codes into (image, 1984) unit vectors, or zeros for a blank image.

    Each channel's mean over the image is subtracted, so that images which are merely busy, or
    striped the same way, do not look alike.
    """
    features = decode(codes)
    features -= features.mean(axis=(1, 2), keepdims=True)
    return l2_normalise(features.reshape(len(codes), -1))


def _roster(hog: Table, copies: Table) -> TaskOutput:
    hashes = hog.read(HASHES)[:, 0]
    textured = hog.read(arrays.WORKING_SIZE).all(axis=1)
    usable = np.flatnonzero(textured & (copies.read(arrays.COPY_OF) < 0))
    roster = usable[np.argsort(hashes[usable], kind="stable")]
    listed = {arrays.ROSTER: roster, arrays.ROSTER_HASH: hashes[roster]}
    return TaskOutput(listed, {"images": len(roster)})


class Purpose(IntEnum):
    """Part of the random seed, so that each kind of sampling has an independent stream."""

    WHITENING = 0
    SEEDS = 1
    DICTIONARIES = 2
    CENTRES = 3
    BASELINE = 4


class Collection:
    """The images in use (not blank, not copies), ordered by the hashes of their keys.

    This order is effectively random and independent of image ids. So any prefix is a random sample,
    and sums and ties come out the same in whatever order images were added to the store.
    """

    def __init__(self, ctx: StageContext) -> None:
        self.hog, self.duplicates = ctx.table("hog"), ctx.table("duplicates")

    def __len__(self) -> int:
        return self.duplicates.rows(arrays.ROSTER)

    def images(self, positions: Sequence[int]) -> list[int]:
        return [int(image) for image in self.duplicates.read(arrays.ROSTER)[positions]]

    def draw(
        self, positions: Sequence[int], seed: int, purpose: Purpose
    ) -> Iterator[tuple[int, list[Level], np.random.Generator]]:
        """Yield the id, the pyramid and a seeded generator for each image at `positions`."""
        pyramids = Pyramids(self.hog)
        hashes = self.duplicates.read(arrays.ROSTER_HASH)[positions]
        for image, key_hash in zip(self.images(positions), hashes, strict=True):
            yield image, pyramids.whole(image), np.random.default_rng([seed, purpose, key_hash])
