"""Stage: store what matching needs, padded so that a single image can be read on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.kernels.lod_paper.pooling import STRIDE
from findling.stages.lod_paper.affinity import Regions, principal_basis
from findling.stages.lod_paper.proposals import seen_boxes
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.backbone import CELL_COUNT
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.spec import Array, ArraySpec, split
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class PaperDescriptors(Stage):
    """Scale each image's RoI descriptors, and find the few directions in which they vary."""

    name: ClassVar[str] = "descriptors"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("features", "proposals")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        NODE_COUNT,
        stored.SEEN_SIZE,
        stored.SCALED_ACTIVATIONS,
        stored.SEEN_BOX,
        stored.BASIS,
    )

    components: Annotated[
        int, Field(ge=0, le=128, description="Directions kept an image; 0 matches exactly.")
    ] = 48

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        return ctx.map(
            "regions",
            partial(_describe, self.components),
            list(zip(features, ctx.table("proposals"), strict=True)),
            span=features.span,
            depends_on=lambda blocks: [block.metadata.digest for block in blocks],
        )


def block_regions(features: Unit, proposals: Unit) -> Iterator[Regions]:
    for cells, boxes, seen, full in zip(
        split(features.read(stored.ACTIVATIONS), features.read(CELL_COUNT)),
        split(proposals.read(stored.NODE_BOX), proposals.read(NODE_COUNT)),
        features.read(stored.SEEN_SIZE),
        features.read(GEOMETRY)[:, :2],
        strict=True,
    ):
        yield Regions(_on_grid(cells, seen), seen_boxes(boxes, full, seen))


def _on_grid(cells: Array, size: Array) -> Array:
    columns, rows = size // STRIDE
    return cells[: rows * columns].reshape(rows, columns, cells.shape[1])


def _describe(components: int, blocks: tuple[Unit, Unit]) -> TaskOutput:
    features, proposals = blocks
    counts, cell_counts = proposals.read(NODE_COUNT), features.read(CELL_COUNT)
    channels = features.metadata.shapes[stored.ACTIVATIONS.name][1]
    cells = np.zeros((len(counts), cell_counts.max(initial=1), channels), np.float32)
    boxes = np.zeros((len(counts), counts.max(initial=1), 4), np.uint16)
    bases = np.zeros((*boxes.shape[:2], components), np.float16)
    for row, unscaled in enumerate(block_regions(features, proposals)):
        regions = unscaled.normalised()
        cells[row, : cell_counts[row]] = regions.cells.reshape(-1, channels)
        boxes[row, : counts[row]] = regions.boxes
        bases[row, : counts[row]] = principal_basis(regions, components)
    arrays = {
        NODE_COUNT: counts,
        stored.SEEN_SIZE: features.read(stored.SEEN_SIZE),
        stored.SCALED_ACTIVATIONS: cells,
        stored.SEEN_BOX: boxes,
    }
    return TaskOutput(arrays | ({stored.BASIS: bases} if components else {}))


def has_basis(unit: Unit) -> bool:
    return stored.BASIS.name in unit.metadata.shapes


def read_descriptors(
    unit: Unit, rows: Sequence[int]
) -> Iterator[tuple[int, Regions, Array, Array | None]]:
    """Yield the row, regions, input size and basis of each image in `rows` that has a proposal."""
    counts, sizes = unit.read(NODE_COUNT), unit.read(stored.SEEN_SIZE)
    rows = [row for row in rows if counts[row]]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows[start : start + ROWS_AT_ONCE]
        cells, boxes = (unit.read(s, batch) for s in (stored.SCALED_ACTIVATIONS, stored.SEEN_BOX))
        bases = unit.read(stored.BASIS, batch).astype(np.float32) if has_basis(unit) else None
        for place, row in enumerate(batch):
            regions = Regions(_on_grid(cells[place], sizes[row]), boxes[place, : counts[row]])
            yield row, regions, sizes[row], None if bases is None else bases[place, : counts[row]]
