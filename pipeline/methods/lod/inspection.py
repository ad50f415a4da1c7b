"""What each stage of the default method made of one image."""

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
from findling.pipeline.output.sheet import COLUMNS, Panel, Row
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.tiles import windows
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.graph import RANK
from findling.storage_schemas.schemas.spec import Array


def lod_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    drawers: dict[str, Drawer] = {
        "features": _whole_view,
        "candidates": _closer_look,
        "neighbours": neighbours_row,
        "matching": partial(matches_row, "candidates", stored.CANDIDATE_BOX),
        "ranking": _ranks,
    }
    if "scale" not in snapshot.record.settings:  # release 0.1.0 stored other arrays
        drawers = {"neighbours": neighbours_row}
    yield from stage_rows(drawers, Subject(snapshot, image_id), picture)


def _best(
    subject: Subject, picture: Image.Image, stage: str, values: Array, name: str
) -> list[Panel]:
    """Return a panel of the 100 candidates of the highest values, and one each of the best."""
    order = np.argsort(-values, kind="stable")[:100]
    boxes = subject.read(stage, stored.CANDIDATE_BOX)[order]
    panels = [Panel(subject.outlined(picture, boxes, 1), f"the best {len(boxes)}")]
    for box, value in zip(boxes[: COLUMNS - 1], values[order], strict=False):
        panels.append(Panel(subject.outlined(picture, box[None]), f"{name} {value:.2f}"))
    return panels


def _whole_view(subject: Subject, picture: Image.Image) -> Row:
    confidences = subject.read("features", stored.CANDIDATE_CONFIDENCE)
    best = _best(subject, picture, "features", confidences, "confidence")
    return Row(
        f"{len(confidences)} candidates in the whole image", [Panel(picture, "as read"), *best]
    )


def _closer_look(subject: Subject, picture: Image.Image) -> Row:
    width, height, _ = subject.read("features", GEOMETRY).tolist()
    depth = int(subject.read("candidates", stored.IMAGE_DEPTH))
    if not depth:
        return Row("depth 0, so there are no tiles", [])
    tiles = np.array(windows((width, height), depth))
    confidences = subject.read("candidates", stored.CANDIDATE_CONFIDENCE)
    panels = [
        Panel(subject.outlined(picture, tiles, 1), f"the {len(tiles)} tiles of the last level")
    ]
    panels += _best(subject, picture, "candidates", confidences, "confidence")
    return Row(f"{len(confidences)} candidates down to depth {depth}", panels)


def _ranks(subject: Subject, picture: Image.Image) -> Row:
    ranks = subject.read("ranking", RANK)
    return Row(f"{len(ranks)} nodes", _best(subject, picture, "candidates", ranks, "rank"))
