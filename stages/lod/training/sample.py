"""The sample of a collection that self-training learns from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from findling.stages.backbone.output import TAPS
from findling.stages.lod.head.layers import Floats
from findling.stages.lod.head.refining import InstanceMask
from findling.storage_schemas.schemas.encodings import l2_normalise

SURE, POSSIBLE = 0.5, 0.08
"""Shares of the typical score, from which an object is a pseudo-label, and is ignored."""


@dataclass(frozen=True)
class ScoredTile:
    """One pass of the backbone and the head, on a tile or on a whole picture."""

    image: Image.Image
    """RGB, at any size."""
    features: Floats
    """(row, column, channel): the backbone's tapped layers."""
    objects: Sequence[InstanceMask]
    """All the head's candidates, weak ones too. Their boxes are in shares of the tile's sides."""
    scores: Floats
    """(object,), from ranking the sample, with no penalty for touching the tile's edge. They must
    be proportional to the ranking's own scores, and not squashed to probabilities.
    """

    @property
    def boxes(self) -> Floats:
        """(object, 4)."""
        return np.array([each.box for each in self.objects], np.float32).reshape(-1, 4)


def typical_score(tiles: Sequence[ScoredTile]) -> float:
    """Return the mean of the scores, weighted by themselves, so that weak ones hardly count."""
    squares = sum(float(tile.scores @ tile.scores) for tile in tiles)
    return squares / max(sum(float(tile.scores.sum()) for tile in tiles), 1e-30)


def output_tokens(features: Floats) -> Floats:
    """Return the last layer's share of (..., channel), of unit length."""
    return l2_normalise(features[..., -features.shape[-1] // TAPS :])
