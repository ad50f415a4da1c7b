"""The one record for an image's objects, in the manner of detectron2's `Instances`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from findling.storage_schemas.schemas import encodings
from findling.storage_schemas.schemas.common import BOX, EMBEDDING, MASK_BITS, MASK_SHAPE, SCORE
from findling.storage_schemas.schemas.spec import Array, Arrays


@dataclass(frozen=True, eq=False)
class Instances:
    """Columns with one row for each of n objects. Indexing filters all the columns together."""

    boxes: Array
    """(n, 4): x0, y0, x1, y1 in pixels."""
    scores: Array
    """(n,): higher is better."""
    masks: Sequence[encodings.Mask | None]
    """Each is (row, column), stretched over its box; None for an object that has only a box."""
    embeddings: Array
    """(n, channels)."""
    categories: Array | None = None
    """(n,), once the objects have been grouped."""

    def __post_init__(self) -> None:
        columns = (self.boxes, self.scores, self.masks, self.embeddings, self.categories)
        lengths = [len(column) for column in columns if column is not None]
        if len(set(lengths)) > 1:
            raise ValueError(f"the columns differ in length: {lengths}")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: slice | Array) -> Instances:
        """Select rows by a slice, an array of indices or a boolean array."""
        return Instances(
            self.boxes[index],
            self.scores[index],
            [self.masks[row] for row in np.arange(len(self))[index]],
            self.embeddings[index],
            None if self.categories is None else self.categories[index],
        )

    @staticmethod
    def concatenate(parts: Sequence[Instances]) -> Instances:
        """Join one or more records. Either all of them have categories, or none does."""
        categories = [part.categories for part in parts if part.categories is not None]
        return Instances(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            [mask for part in parts for mask in part.masks],
            np.concatenate([part.embeddings for part in parts]),
            np.concatenate(categories) if categories else None,
        )

    def best_first(self) -> Instances:
        """Sort by falling score. Ties keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def to_arrays(self, levels: float = 2) -> Arrays:
        """Return the arrays that an "objects" stage stores. The rows must be best first.

        Embeddings are normalised and quantised, and masks are packed as bits. Categories are
        left out, because the "categories" stage stores them.
        """
        shapes, bits = encodings.pack_masks(self.masks)
        return {
            BOX: self.boxes.reshape(-1, 4),
            SCORE: self.scores,
            EMBEDDING: encodings.quantise(encodings.l2_normalise(self.embeddings), levels),
            MASK_SHAPE: shapes,
            MASK_BITS: bits,
        }

    @staticmethod
    def from_arrays(stored: Arrays, categories: Array | None = None) -> Instances:
        """The inverse of `to_arrays`, up to quantisation. Embeddings come back with unit length."""
        masks = encodings.unpack_masks(stored[MASK_SHAPE], stored[MASK_BITS])
        embeddings = encodings.l2_normalise(stored[EMBEDDING])
        return Instances(stored[BOX], stored[SCORE], masks, embeddings, categories)
