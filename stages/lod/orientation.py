"""Which of a region and its complement is the figure.

The two have opposite descriptors and match equally well, so without this the ranking can settle
on backgrounds. Across a collection, objects lie inside the frame more than along its border.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.lod import INWARD, INWARD_SUM
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

BLOCKS_AT_ONCE = 1024


@dataclass(frozen=True)
class Orientation(Stage):
    """Find how the interiors of the collection's images differ from their borders."""

    name: ClassVar[str] = "orientation"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("proposals",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (INWARD,)

    def run(self, ctx: StageContext) -> Table:
        blocks = ctx.table("proposals")
        if len(blocks) > BLOCKS_AT_ONCE:
            runs = spans(len(blocks), BLOCKS_AT_ONCE)
            blocks = ctx.map("sums", partial(_partial_sum, blocks), runs, scratch=True)
        return ctx.once("direction", partial(_direction, blocks))


def _sum(blocks: Table, indices: range) -> Array:
    return np.asarray(np.sum(concurrently(lambda i: blocks[i].read(INWARD_SUM), indices), axis=0))


def _partial_sum(blocks: Table, indices: range) -> TaskOutput:
    return TaskOutput({INWARD_SUM: _sum(blocks, indices)})


def _direction(blocks: Table) -> TaskOutput:
    return TaskOutput({INWARD: l2_normalise(_sum(blocks, range(len(blocks))))})
