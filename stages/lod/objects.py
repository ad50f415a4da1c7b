"""Scores each image's candidates by what the collection has shown foreground to be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.instances import Instances
from findling.stages.lod.blobs import blobs
from findling.stages.lod.candidates import DESCRIPTION, covers_of, embed, stored_candidates
from findling.stages.lod.familiarity import familiarity
from findling.stages.lod.foreground import Model, foreground_map
from findling.stages.lod.head.refining import Outline, tightened
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import (
    BLOCK_IMAGES,
    BOX,
    GEOMETRY,
    MADE_FROM,
    MAX_OBJECTS,
    OBJECT_ARRAYS,
)
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec, pack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

EVEN_ODDS = 0.2
"""A candidate this strong scores a half."""
SLOPE = 1.6
BLOB_CONFIDENCE = 0.93
FAMILIARITY_POWER = 1.5


@dataclass(frozen=True)
class Learnt:
    """What a store has learnt from its collection, and whether its candidates come from a head."""

    foreground: Model
    familiarity: Model
    has_head: bool

    @staticmethod
    def units(table: Callable[[str, str | None], Table]) -> list[Unit]:
        rounds = (("foreground", None), ("foreground", "familiarity"), ("features", "backbone"))
        return [table(*each)[0] for each in rounds]

    @classmethod
    def read(cls, units: Sequence[Unit]) -> "Learnt":
        specs = (stored.FOREGROUND_MODEL, stored.FAMILIARITY_MODEL, stored.HEAD)
        foreground, familiar, head = map(Unit.read, units, specs)
        return cls(foreground, familiar, bool(head[0]))


@dataclass(frozen=True)
class Objects(Stage):
    """Rank each image's candidates by the collection's foreground, and describe them."""

    name: ClassVar[str] = "objects"
    version: ClassVar[int] = 3
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("features", "foreground")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*OBJECT_ARRAYS, MADE_FROM)

    recurrence: Annotated[
        float, Field(ge=0, le=4, description="Higher favours what recurs in the collection.")
    ] = 0.7
    least_score: Annotated[
        float, Field(gt=0, lt=1, description="Weaker candidates are not kept.")
    ] = 0.002

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        find = partial(_find_in_span, self, features, Learnt.units(ctx.table))
        return ctx.map_each_image("objects", find, span=span_for(features.rows(GEOMETRY)))

    def find(self, image: Arrays, learnt: Learnt, size: Sequence[int]) -> Arrays:
        """`image` holds its rows of `DESCRIPTION`, and `size` its width and height."""
        tokens, (rows, columns) = unpack_tokens(image[stored.TOKENS]), image[stored.GRID].tolist()
        outlines, confidences = stored_candidates(image)
        if len(tokens) and (outlines or not learnt.has_head):
            foreground = foreground_map(tokens, learnt.foreground).reshape(rows, columns)
            if not learnt.has_head:
                outlines, confidences = _pieces(foreground)
        if not outlines:
            return Instances(np.zeros((0, 4)), np.zeros(0), [], tokens[:0]).to_arrays()

        covers = covers_of(outlines, rows, columns)
        embeddings = embed(covers, tokens)
        standing = covers @ foreground.ravel() / covers.sum(axis=1) / (foreground.max() + 1e-9)
        standing *= familiarity(embeddings, learnt.familiarity) ** FAMILIARITY_POWER
        odds = (confidences * standing**self.recurrence / EVEN_ODDS) ** SLOPE
        scores = odds / (1 + odds)
        kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= self.least_score)]
        kept = kept[:MAX_OBJECTS]
        pixels = np.rint(np.stack([outline.box for outline in outlines])[kept] * np.tile(size, 2))
        # An image can have fewer pixels than cells.
        pixels[:, :2] = np.minimum(pixels[:, :2], np.subtract(size, 1))
        pixels[:, 2:] = np.maximum(pixels[:, 2:], pixels[:, :2] + 1)
        masks = [outlines[index].mask for index in kept]
        return Instances(pixels, scores[kept], masks, embeddings[kept]).to_arrays()


def _pieces(foreground: NDArray[np.float32]) -> tuple[list[Outline], NDArray[np.float32]]:
    found = list(blobs(foreground))
    outlines = [
        tightened(blob.soft_mask > 0.5, (0, 0), blob.soft_mask.shape[::-1]) for blob in found
    ]
    strengths = [
        blob.steadiness * blob.soft_mask.mean() ** 0.15 * foreground.max() for blob in found
    ]
    return outlines, BLOB_CONFIDENCE * np.array(strengths, np.float32)


def _find_in_span(
    stage: Objects, features: Table, models: Sequence[Unit], ids: range
) -> TaskOutput:
    found, learnt, specs = [], Learnt.read(models), (*DESCRIPTION, GEOMETRY)
    for block in spans(len(ids), BLOCK_IMAGES):
        for image in features.each_image(specs, ids[block.start : block.stop]):
            found.append(stage.find(image, learnt, image[GEOMETRY][:2].tolist()))
    arrays = pack(found)
    return TaskOutput(arrays, {"objects": len(arrays[BOX])})
