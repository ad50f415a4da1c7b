"""Candidate regions: the top of each image's tree of alike, touching cells."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.kernels.lod.tree import leaf_ranges, ward_merges
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas.backbone import CELL_COUNT
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.lod import (
    CELL_ORDER,
    GRID,
    INWARD_SUM,
    REGION_COUNT,
    REGION_RANGE,
    TOKENS,
)
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec, pack, split
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit


@dataclass(frozen=True)
class Proposals(Stage):
    """Merge each image's cells into a tree, and keep its large regions."""

    name: ClassVar[str] = "proposals"
    version: ClassVar[int] = 1
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("features",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        CELL_COUNT,
        CELL_ORDER,
        REGION_COUNT,
        REGION_RANGE,
        INWARD_SUM,
    )

    merges: Annotated[
        int, Field(ge=1, le=127, description="The children of this many last merges are regions.")
    ] = 60
    least_cells: Annotated[int, Field(ge=1, description="Smaller regions are dropped.")] = 3

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        return ctx.map(
            "trees",
            partial(_propose, self),
            list(features),
            span=features.span,
            depends_on=lambda block: block.metadata.digest,
        )

    def regions(self, tokens: NDArray[np.float32], columns: int) -> Arrays:
        if not len(tokens):
            return {CELL_ORDER: np.zeros(0, np.int32), REGION_RANGE: np.zeros((0, 2), np.int32)}
        merges = ward_merges(tokens, columns)
        order, ranges = leaf_ranges(merges)
        ranges = ranges[np.unique(merges[-self.merges :])]
        large = ranges[:, 1] - ranges[:, 0] >= self.least_cells
        return {CELL_ORDER: order, REGION_RANGE: ranges[large]}


def _propose(stage: Proposals, block: Unit) -> TaskOutput:
    packed = block.read(TOKENS)
    inward = np.zeros(2 * packed.shape[1])
    images = []
    for (rows, columns), cells in zip(
        block.read(GRID), split(packed, block.read(CELL_COUNT)), strict=True
    ):
        tokens = unpack_tokens(cells)
        images.append(stage.regions(tokens, int(columns)))
        if len(tokens):
            inner = np.pad(np.ones((rows - 2, columns - 2), bool), 1).ravel()
            inward += np.where(inner, 1 / inner.sum(), -1 / (~inner).sum()).astype("f4") @ tokens
    arrays = pack(images)
    return TaskOutput(arrays | {INWARD_SUM: inward}, {"regions": len(arrays[REGION_RANGE])})
