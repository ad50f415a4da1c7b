"""Pictures of each stage's output for one image, for `findling inspect` on LOD as published."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image

from findling.pipeline.inspection.graph_rows import Subject, matches_row, neighbours_row
from findling.pipeline.output.sheet import COLUMNS, Panel, Row, heat
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.kernels.lod_paper.regions import STRIDE
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.graph import RANK


def paper_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    subject = Subject(snapshot, image_id, picture)
    if not subject.read("features", stored.SEEN_SIZE).all():
        yield Row("features: the image is blank, so it has no activations", [])
        return
    drawers: dict[str, Callable[[Subject], Row]] = {
        "features": _features,
        "proposals": _groups,
        "neighbours": neighbours_row,
        "matching": partial(matches_row, "proposals", stored.NODE_BOX),
        "ranking": _ranks,
    }
    yield from subject.rows(drawers)


def _features(subject: Subject) -> Row:
    columns, rows = subject.read("features", stored.SEEN_SIZE) // STRIDE
    hot = heat(subject.picture, subject.read("features", stored.SALIENCY).reshape(rows, columns))
    panels = [Panel(subject.picture, "as read"), Panel(hot, "last layer's saliency")]
    return Row(f"{rows} rows of {columns} cells", panels)


def _groups(subject: Subject) -> Row:
    boxes = subject.read("proposals", stored.NODE_BOX)
    groups = subject.read("proposals", stored.NODE_GROUP)
    names, sizes = np.unique(groups, return_counts=True)
    panels = [subject.outlined(boxes, "all", 1)]
    for at in np.argsort(-sizes, kind="stable")[: COLUMNS - 1]:
        panels.append(subject.outlined(boxes[groups == names[at]], f"a group of {sizes[at]}", 1))
    return Row(f"{len(groups)} boxes in {len(names)} groups", panels)


def _ranks(subject: Subject) -> Row:
    boxes, ranks = subject.read("proposals", stored.NODE_BOX), subject.read("ranking", RANK)
    if not ranks.any():
        return Row("no proposal of this image has a match", [])
    panels = subject.best(boxes, ranks, 50, "{place}: rank {:.2e}")
    return Row(f"the best of {len(ranks)} nodes", panels)
