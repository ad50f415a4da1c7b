"""Describes a picture or a box as the default method describes its objects."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.features import Features
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.backbone import BACKBONE
from findling.storage_schemas.schemas.common import EMBEDDING
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.spec import Array, Arrays


def lod_query(snapshot: Snapshot, picture: Image.Image, box: Box | None) -> Array:
    if box is None:
        return _best_object(snapshot, picture)
    described = _describe(snapshot, picture, head="none")
    rows, columns = described[stored.GRID]
    down = _cover(box[1] / picture.height, box[3] / picture.height, rows)
    across = _cover(box[0] / picture.width, box[2] / picture.width, columns)
    weights = np.outer(down, across).reshape(1, -1)
    return np.asarray(weights @ unpack_tokens(described[stored.TOKENS]))


def _describe(snapshot: Snapshot, picture: Image.Image, **changes: Any) -> Arrays:
    # For one picture, PyTorch would take longer to load than ONNX takes to answer.
    stage = Features(**snapshot.record.settings["features"])
    extractor = replace(stage, backend="onnx", **changes).extractor()
    # Other weights under the same name are then refused.
    checksum = str(snapshot.table("features", "backbone")[0].read(BACKBONE)[0])
    return replace(extractor, checksum=checksum).extract(picture, picture.size)


def _cover(start: float, stop: float, cells: int) -> Array:
    """Return each cell's part of an arch over the range: a box's rim is mostly background."""
    edges = (np.linspace(0, 1, cells + 1) - start) / (stop - start)
    return np.asarray(-np.diff(np.cos(np.pi * edges.clip(0, 1))))


def _best_object(snapshot: Snapshot, picture: Image.Image) -> Array:
    from findling.stages.lod.objects import (  # loads numba, which a box does not need
        Learnt,
        Objects,
    )

    described = _describe(snapshot, picture)
    stage = Objects(**snapshot.record.settings["objects"])
    found = stage.find(described, Learnt.read(Learnt.units(snapshot.table)), picture.size)
    return found[EMBEDDING][:1]
