"""Pictures of each stage's output for one image, for `findling inspect` on LOD as published."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

from findling.pipeline.inspection.graph_rows import (
    Drawer,
    Subject,
    matches_row,
    neighbours_row,
    stage_rows,
)
from findling.pipeline.output.sheet import COLUMNS, Panel, Row, heat
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.kernels.lod_paper.regions import STRIDE
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.graph import RANK
from findling.storage_schemas.schemas.spec import Array


def paper_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    subject = Subject(snapshot, image_id)
    if not subject.read("features", stored.SEEN_SIZE).all():
        yield Row("features: the image is blank, so it has no activations", [])
        return
    drawers: dict[str, Drawer] = {
        "features": _features,
        "proposals": _groups,
        "neighbours": neighbours_row,
        "matching": partial(matches_row, "proposals", stored.NODE_BOX),
        "ranking": _ranks,
    }
    yield from stage_rows(drawers, subject, picture)


def _outlined(subject: Subject, picture: Image.Image, nodes: Array, width: int = 3) -> Image.Image:
    return subject.outlined(picture, subject.read("proposals", stored.NODE_BOX)[nodes], width)


def _features(subject: Subject, picture: Image.Image) -> Row:
    columns, rows = subject.read("features", stored.SEEN_SIZE) // STRIDE
    saliency = subject.read("features", stored.SALIENCY).reshape(rows, columns)
    panels = [Panel(picture, "as read"), Panel(heat(picture, saliency), "last layer's saliency")]
    return Row(f"{rows} rows of {columns} cells", panels)


def _groups(subject: Subject, picture: Image.Image) -> Row:
    groups = subject.read("proposals", stored.NODE_GROUP)
    names, sizes = np.unique(groups, return_counts=True)
    panels = [Panel(_outlined(subject, picture, np.arange(len(groups)), 1), "all")]
    for place in np.argsort(-sizes, kind="stable")[: COLUMNS - 1]:
        members = _outlined(subject, picture, groups == names[place], 1)
        panels.append(Panel(members, f"a group of {sizes[place]}"))
    return Row(f"{len(groups)} boxes in {len(names)} groups", panels)


def _ranks(subject: Subject, picture: Image.Image) -> Row:
    ranks = subject.read("ranking", RANK)
    if not ranks.any():
        return Row("no proposal of this image has a match", [])
    order = np.argsort(-ranks, kind="stable")
    panels = [Panel(_outlined(subject, picture, order[:50], 1), "the best 50")]
    for place, node in enumerate(order[: COLUMNS - 1], 1):
        caption = f"{place}: rank {ranks[node]:.2e}"
        panels.append(Panel(_outlined(subject, picture, np.array([node])), caption))
    return Row(f"the best of {len(ranks)} nodes", panels)
