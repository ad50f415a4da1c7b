"""Rows of `inspect --image` for the methods that match neighbouring images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from findling.pipeline.output.sheet import COLUMNS, SIDE, Panel, Row, fitted
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph.row_blocks import Pairs
from findling.storage_schemas.errors import SourceFileError
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.graph import NEIGHBOUR_COSINE, NEIGHBOURS
from findling.storage_schemas.schemas.spec import Array, ArraySpec, offsets


@dataclass(frozen=True)
class Subject:
    """One image of a store, whose stored arrays and picture can be read."""

    snapshot: Snapshot
    id: int

    def read(self, stage: str, spec: ArraySpec) -> Array:
        return self.snapshot.table(stage).per_image(spec, range(self.id, self.id + 1))[0]

    def key(self) -> str:
        return self.snapshot.key(self.id)

    def picture(self) -> Image.Image:
        try:
            return fitted(self.snapshot.picture(self.id, self.key(), SIDE))
        except SourceFileError:  # what was stored can still be shown
            return Image.new("RGB", (SIDE, SIDE * 3 // 4), "grey")

    def outlined(self, picture: Image.Image, boxes: Array, width: int = 3) -> Image.Image:
        """Draw (n, 4) boxes on a copy of its picture: from outside, so that small objects show."""
        drawn, size = picture.copy(), np.tile(picture.size, 2)
        scaled = boxes * size / np.tile(self.read("features", GEOMETRY)[:2], 2)
        for corners in (scaled + np.repeat([-width, width - 1], 2)).clip(0, size - 1).tolist():
            ImageDraw.Draw(drawn).rectangle(corners, outline="#ffd500", width=width)
        return drawn


Drawer = Callable[[Subject, Image.Image], Row]


def stage_rows(
    drawers: Mapping[str, Drawer], subject: Subject, picture: Image.Image
) -> Iterator[Row]:
    """Yield a titled row for each of these stages that has finished."""
    # Under --frozen, a kept stage may not know the image.
    kept = [stage.name for stage in subject.snapshot.record.stages if stage.kept]
    for stage, draw in drawers.items():
        if stage in subject.snapshot.finished and stage not in kept:
            row = draw(subject, picture)
            yield replace(row, title=f"{stage}: {row.title}")


def neighbours_row(subject: Subject, picture: Image.Image) -> Row:
    ids = subject.read("neighbours", NEIGHBOURS)
    cosines = subject.read("neighbours", NEIGHBOUR_COSINE)
    others = [replace(subject, id=int(other)) for other in ids[ids >= 0][:COLUMNS]]
    panels = [
        Panel(other.picture(), f"{other.key()}, cosine {cosine:.2f}")
        for other, cosine in zip(others, cosines, strict=False)
    ]
    return Row(f"the nearest of {np.count_nonzero(ids >= 0)}", panels)


def matches_row(stage: str, spec: ArraySpec, subject: Subject, picture: Image.Image) -> Row:
    """Show the best match in each of a few images. `stage` stores the nodes' boxes as `spec`."""
    graph = subject.snapshot.table("matching")
    pairs = Pairs.read(graph[subject.id // graph.span]).of(range(subject.id, subject.id + 1))
    pairs = pairs.take(np.flatnonzero(pairs.partners != subject.id))
    bounds = offsets(pairs.counts)
    strongest = [a + pairs.weights[a:b].argmax() for a, b in pairwise(bounds)]
    panels = []
    for pair in np.argsort(pairs.weights[strongest], kind="stable")[::-1][: COLUMNS // 2]:
        entry, other = strongest[pair], replace(subject, id=int(pairs.partners[pair]))
        ours = subject.read(stage, spec)[[pairs.rows[entry]]]
        theirs = other.read(stage, spec)[[pairs.columns[entry]]]
        panels += [
            Panel(subject.outlined(picture, ours), f"weight {pairs.weights[entry]:.3g}, with"),
            Panel(other.outlined(other.picture(), theirs), other.key()),
        ]
    return Row(f"the best of {len(pairs.weights)} matches in {len(strongest)} images", panels)
