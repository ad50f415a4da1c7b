"""Scores each image's candidates by what the collection has shown foreground to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.instances.outlines import Outline, tightened
from findling.stages.kernels.regions import cover_cells
from findling.stages.lod.blobs import blobs
from findling.stages.lod.foreground import Model, foreground_map
from findling.stages.protocol import Stage, Work
from findling.stages.sampling import span_for
from findling.storage_schemas import lod_arrays as stored
from findling.storage_schemas.arrays import (
    BLOCK_IMAGES,
    BOX,
    GEOMETRY,
    MADE_FROM,
    MOST_OBJECTS,
    OBJECT_ARRAYS,
)
from findling.storage_schemas.encodings import object_arrays, unpack_masks, unpack_tokens
from findling.storage_schemas.spec import Arrays, ArraySpec, pack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Piece, Unit

EVEN_ODDS = 0.15
"""A candidate this strong scores a half."""
SLOPE = 1.6
BLOB_CONFIDENCE = 0.7
DESCRIPTION = (stored.GRID, stored.TOKENS, *stored.CANDIDATE_ARRAYS)


@dataclass(frozen=True)
class Objects(Stage):
    """Rank each image's candidates by the collection's foreground, and describe them."""

    name: ClassVar[str] = "objects"
    version: ClassVar[int] = 2
    applies: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("features", "foreground")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*OBJECT_ARRAYS, MADE_FROM)

    recurrence: Annotated[
        float, Field(ge=0, le=4, description="Higher favours what recurs in the collection.")
    ] = 0.7
    least_score: Annotated[
        float, Field(gt=0, lt=1, description="Weaker candidates are not kept.")
    ] = 0.002

    def run(self, work: Work) -> None:
        features = work.table("features")
        sources = (features, work.table("features", "backbone")[0], work.table("foreground")[0])
        span = span_for(features.rows(GEOMETRY))
        work.map_each_image("objects", partial(_find_in_span, self, *sources), span=span)

    def find(self, image: Arrays, model: Model, size: Sequence[int], *, has_head: bool) -> Arrays:
        """`image` holds its rows of `DESCRIPTION`, and `size` its width and height."""
        tokens, (rows, columns) = unpack_tokens(image[stored.TOKENS]), image[stored.GRID].tolist()
        outlines, confidences = stored_candidates(image)
        if len(tokens) and (outlines or not has_head):
            foreground = foreground_map(tokens, model).reshape(rows, columns)
            if not has_head:
                outlines, confidences = _pieces(foreground)
        if not outlines:
            return object_arrays(np.zeros((0, 4)), np.zeros(0), tokens[:0], [])

        covers = np.stack([cover_cells(o.mask, o.box, rows, columns).ravel() for o in outlines])
        standing = covers @ foreground.ravel() / covers.sum(axis=1) / (foreground.max() + 1e-9)
        odds = (confidences * standing**self.recurrence / EVEN_ODDS) ** SLOPE
        scores = odds / (1 + odds)
        kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= self.least_score)]
        kept = kept[:MOST_OBJECTS]
        pixels = np.rint(np.stack([outline.box for outline in outlines])[kept] * np.tile(size, 2))
        # An image can have fewer pixels than cells.
        pixels[:, :2] = np.minimum(pixels[:, :2], np.subtract(size, 1))
        pixels[:, 2:] = np.maximum(pixels[:, 2:], pixels[:, :2] + 1)
        masks = [outlines[index].mask for index in kept]
        return object_arrays(pixels, scores[kept], covers[kept] ** 2 @ tokens, masks)


def stored_candidates(image: Arrays) -> tuple[list[Outline], NDArray[np.float32]]:
    masks = unpack_masks(image[stored.CANDIDATE_SHAPE], image[stored.CANDIDATE_BITS])
    boxes = zip(image[stored.CANDIDATE_BOX], masks, strict=True)
    outlines = [Outline(box, mask) for box, mask in boxes if mask is not None]
    return outlines, image[stored.CANDIDATE_CONFIDENCE]


def _pieces(foreground: NDArray[np.float32]) -> tuple[list[Outline], NDArray[np.float32]]:
    found = list(blobs(foreground))
    outlines = [tightened(blob.belief > 0.5, (0, 0), blob.belief.shape[::-1]) for blob in found]
    strengths = [blob.steadiness * blob.belief.mean() ** 0.15 * foreground.max() for blob in found]
    return outlines, BLOB_CONFIDENCE * np.array(strengths, np.float32)


def _find_in_span(
    stage: Objects, features: Table, backbone: Unit, foreground: Unit, ids: range
) -> Piece:
    model, has_head = foreground.read(stored.FOREGROUND_MODEL), bool(backbone.read(stored.HEAD)[0])
    found, specs = [], (*DESCRIPTION, GEOMETRY)
    for block in spans(len(ids), BLOCK_IMAGES):
        for image in features.each_image(specs, ids[block.start : block.stop]):
            found.append(stage.find(image, model, image[GEOMETRY][:2].tolist(), has_head=has_head))
    arrays = pack(found)
    return Piece(arrays, {"objects": len(arrays[BOX])})
