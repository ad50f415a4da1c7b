"""Which of a region and its complement is the figure.

The two have opposite descriptors and match equally well, so without this the ranking can settle
on backgrounds. Across a collection, objects lie inside the frame more than along its border.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from findling.stages.protocol import Stage, Work
from findling.storage_schemas.encodings import unit_length
from findling.storage_schemas.files import concurrently
from findling.storage_schemas.lod_arrays import INWARD, INWARD_SUM
from findling.storage_schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Piece


@dataclass(frozen=True)
class Orientation(Stage):
    """Find how the interiors of the collection's images differ from their borders."""

    name: ClassVar[str] = "orientation"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("proposals",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (INWARD,)

    def run(self, work: Work) -> None:
        work.once("direction", partial(_direction, work.table("proposals")))


def _direction(proposals: Table) -> Piece:
    sums = concurrently(lambda block: block.read(INWARD_SUM), proposals)
    return Piece({INWARD: unit_length(np.sum(sums, axis=0))})
