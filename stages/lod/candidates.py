"""An image's candidates, as the stages after `features` read them."""

from collections.abc import Sequence

import numpy as np

from findling.stages.kernels.lod.regions import cover_cells
from findling.stages.lod.head.network import Floats
from findling.stages.lod.head.refining import Outline
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.encodings import l2_normalise, unpack_masks
from findling.storage_schemas.schemas.spec import Arrays

DESCRIPTION = (stored.GRID, stored.TOKENS, *stored.CANDIDATE_ARRAYS)


def stored_candidates(image: Arrays) -> tuple[list[Outline], Floats]:
    """`image` holds its rows of `DESCRIPTION`. Return outlines and confidences."""
    masks = unpack_masks(image[stored.CANDIDATE_SHAPE], image[stored.CANDIDATE_BITS])
    boxes = zip(image[stored.CANDIDATE_BOX], masks, strict=True)
    outlines = [Outline(box, mask) for box, mask in boxes if mask is not None]
    return outlines, image[stored.CANDIDATE_CONFIDENCE]


def covers_of(outlines: Sequence[Outline], rows: int, columns: int) -> Floats:
    """Return (outline, cell)."""
    covers = [cover_cells(each.mask, each.box, rows, columns) for each in outlines]
    return np.array(covers, np.float32).reshape(len(outlines), rows * columns)


def embed(covers: Floats, tokens: Floats) -> Floats:
    return l2_normalise(covers**2 @ tokens)
