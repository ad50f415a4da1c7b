"""Rows of `inspect --image` for the methods that match neighbouring images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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
    """One image of a store, whose stored arrays can be read and drawn on its picture."""

    snapshot: Snapshot
    id: int
    picture: Image.Image

    @property
    def key(self) -> str:
        return self.snapshot.key(self.id)

    def read(self, stage: str, spec: ArraySpec) -> Array:
        return self.snapshot.table(stage).per_image(spec, range(self.id, self.id + 1))[0]

    def other(self, image_id: int) -> "Subject":
        try:
            picture = fitted(self.snapshot.picture(image_id, SIDE))
        except SourceFileError:  # what was stored can still be shown
            picture = Image.new("RGB", (SIDE, SIDE * 3 // 4), "grey")
        return Subject(self.snapshot, image_id, picture)

    def outlined(self, boxes: Array, caption: str, width: int = 3) -> Panel:
        """Draw (n, 4) boxes on a copy of its picture: from outside, so that small objects show."""
        drawn, size = self.picture.copy(), np.tile(self.picture.size, 2)
        scaled = boxes * size / np.tile(self.read("features", GEOMETRY)[:2], 2)
        for corners in (scaled + np.repeat([-width, width - 1], 2)).clip(0, size - 1).tolist():
            ImageDraw.Draw(drawn).rectangle(corners, outline="#ffd500", width=width)
        return Panel(drawn, caption)

    def best(self, boxes: Array, values: Array, count: int, caption: str) -> list[Panel]:
        """Return a panel of the `count` boxes of the highest values, and one each of the best."""
        order = np.argsort(-values, kind="stable")[:count]
        panels = [self.outlined(boxes[order], f"the best {len(order)}", 1)]
        for place, row in enumerate(order[: COLUMNS - 1], 1):
            panels.append(self.outlined(boxes[[row]], caption.format(values[row], place=place)))
        return panels

    def rows(self, drawers: Mapping[str, Callable[["Subject"], Row]]) -> Iterator[Row]:
        """Yield a titled row for each of these stages that has finished."""
        # Under --frozen, a kept stage may not know the image.
        kept = [stage.name for stage in self.snapshot.record.stages if stage.kept]
        for stage, draw in drawers.items():
            if stage in self.snapshot.finished and stage not in kept:
                row = draw(self)
                yield Row(f"{stage}: {row.title}", row.panels)


def neighbours_row(subject: Subject) -> Row:
    ids = subject.read("neighbours", NEIGHBOURS)
    cosines = subject.read("neighbours", NEIGHBOUR_COSINE)
    others = [subject.other(int(other)) for other in ids[ids >= 0][:COLUMNS]]
    panels = [
        Panel(other.picture, f"{other.key}, cosine {cosine:.2f}")
        for other, cosine in zip(others, cosines, strict=False)
    ]
    return Row(f"the nearest of {np.count_nonzero(ids >= 0)}", panels)


def matches_row(stage: str, spec: ArraySpec, subject: Subject) -> Row:
    """Show the best match in each of a few images. `stage` stores the nodes' boxes as `spec`."""
    graph = subject.snapshot.table("matching")
    pairs = Pairs.read(graph[subject.id // graph.span]).of(range(subject.id, subject.id + 1))
    pairs = pairs.take(np.flatnonzero(pairs.partners != subject.id))
    bounds = offsets(pairs.counts)
    strongest = [a + pairs.weights[a:b].argmax() for a, b in pairwise(bounds)]
    panels = []
    for pair in np.argsort(pairs.weights[strongest], kind="stable")[::-1][: COLUMNS // 2]:
        entry, other = strongest[pair], subject.other(int(pairs.partners[pair]))
        ours = subject.read(stage, spec)[[pairs.rows[entry]]]
        theirs = other.read(stage, spec)[[pairs.columns[entry]]]
        caption = f"weight {pairs.weights[entry]:.3g}, with"
        panels += [subject.outlined(ours, caption), other.outlined(theirs, other.key)]
    return Row(f"the best of {len(pairs.weights)} matches in {len(strongest)} images", panels)
