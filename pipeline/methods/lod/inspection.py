"""What each stage of the default method made of one image."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image

from findling.pipeline.inspection.graph_rows import Subject, matches_row, neighbours_row
from findling.pipeline.output.sheet import Panel, Row
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.tiles import windows
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.graph import RANK


def lod_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    drawers: dict[str, Callable[[Subject], Row]] = {
        "features": _whole_view,
        "candidates": _closer_look,
        "neighbours": neighbours_row,
        "matching": partial(matches_row, "candidates", stored.CANDIDATE_BOX),
        "ranking": _ranks,
    }
    if "scale" not in snapshot.record.settings:  # release 0.1.0 stored other arrays
        drawers = {"neighbours": neighbours_row}
    return Subject(snapshot, image_id, picture).rows(drawers)


def _most_confident(subject: Subject, stage: str) -> tuple[int, list[Panel]]:
    boxes = subject.read(stage, stored.CANDIDATE_BOX)
    confidences = subject.read(stage, stored.CANDIDATE_CONFIDENCE)
    return len(boxes), subject.best(boxes, confidences, 100, "confidence {:.2f}")


def _whole_view(subject: Subject) -> Row:
    count, best = _most_confident(subject, "features")
    return Row(f"{count} candidates in the whole image", [Panel(subject.picture, "as read"), *best])


def _closer_look(subject: Subject) -> Row:
    width, height, _ = subject.read("features", GEOMETRY).tolist()
    depth = int(subject.read("candidates", stored.IMAGE_DEPTH))
    if not depth:
        return Row("depth 0, so there are no tiles", [])
    tiles = np.array(windows((width, height), depth))
    grid = subject.outlined(tiles, f"the {len(tiles)} tiles of the last level", 1)
    count, best = _most_confident(subject, "candidates")
    return Row(f"{count} candidates down to depth {depth}", [grid, *best])


def _ranks(subject: Subject) -> Row:
    boxes, ranks = subject.read("candidates", stored.CANDIDATE_BOX), subject.read("ranking", RANK)
    return Row(f"{len(ranks)} nodes", subject.best(boxes, ranks, 100, "rank {:.2f}"))
