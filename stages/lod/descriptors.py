"""What sets each region apart from the rest of its image."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.kernels.lod.tree import region_sums
from findling.stages.lod.trees import Tree, read_trees
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas.encodings import quantise
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.lod import DESCRIPTORS, GRID, INWARD, NODE_REGION
from findling.storage_schemas.schemas.spec import ArraySpec, pack
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

LEVELS = 2.5


@dataclass(frozen=True)
class Descriptors(Stage):
    """Describe each region, and keep those that face inwards as the graph's nodes."""

    name: ClassVar[str] = "descriptors"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("features", "proposals", "orientation")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (NODE_COUNT, NODE_REGION, DESCRIPTORS)

    area_power: Annotated[
        float, Field(ge=0, le=1, description="Higher favours regions of about half the image.")
    ] = 0.25

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        span = span_for(features.rows(GRID))
        sources = (features, ctx.table("proposals"), ctx.table("orientation")[0])
        units = spans(features.rows(GRID), span)
        return ctx.map("nodes", partial(_describe_span, self, *sources), units, span=span)

    def describe(self, tree: Tree) -> NDArray[np.float32]:
        """Return (mean token inside − mean outside) · (a(1 − a))^power; a is the share of area."""
        cells = len(tree.tokens)
        sizes = np.diff(tree.ranges).astype(np.float32)
        inside = region_sums(tree.tokens, tree.order, tree.ranges)
        contrast = inside / sizes - (tree.tokens.sum(axis=0) - inside) / (cells - sizes)
        weights = (sizes * (cells - sizes) / max(cells, 1) ** 2) ** self.area_power
        return np.asarray(contrast * weights, dtype=np.float32)


def _describe_span(
    stage: Descriptors, features: Table, proposals: Table, orientation: Unit, ids: range
) -> TaskOutput:
    inward = orientation.read(INWARD)
    regions, descriptors = [], []
    for tree in read_trees(features, proposals, ids):
        described = stage.describe(tree)
        regions.append(np.flatnonzero(described @ inward > 0))
        descriptors.append(quantise(described[regions[-1]], LEVELS))
    padded = np.zeros((len(ids), max(1, *map(len, regions)), len(inward)), np.int8)
    for slots, nodes in zip(padded, descriptors, strict=True):
        slots[: len(nodes)] = nodes
    arrays = pack([{NODE_REGION: kept} for kept in regions])
    return TaskOutput(arrays | {DESCRIPTORS: padded}, {"nodes": len(arrays[NODE_REGION])})
