"""Describes a picture or a box as the default method describes its objects."""

from dataclasses import replace

import numpy as np
from PIL import Image

from findling.pipeline.search.query import Box
from findling.pipeline.snapshot import Snapshot
from findling.stages.lod.features import Features
from findling.storage_schemas import lod_arrays as stored
from findling.storage_schemas.arrays import EMBEDDING
from findling.storage_schemas.encodings import unpack_tokens
from findling.storage_schemas.spec import Array, Arrays


def lod_query(snapshot: Snapshot, picture: Image.Image, box: Box | None) -> Array:
    if box is None:
        return _best_object(snapshot, picture)
    described = _describe(snapshot, picture)
    rows, columns = described[stored.GRID]
    down = _cover(box[1] / picture.height, box[3] / picture.height, rows)
    across = _cover(box[0] / picture.width, box[2] / picture.width, columns)
    weights = np.outer(down, across).reshape(1, -1)
    return np.asarray(weights @ unpack_tokens(described[stored.TOKENS]))


def _describe(snapshot: Snapshot, picture: Image.Image) -> Arrays:
    describer = Features(**snapshot.record.settings["features"]).describer()
    # Other weights under the same name are then refused.
    checksum = str(snapshot.table("features", "backbone")[0].read(stored.BACKBONE)[0])
    return replace(describer, checksum=checksum).describe(picture, picture.size)


def _cover(start: float, stop: float, cells: int) -> Array:
    """Return each cell's part of an arch over the range: a box's rim is mostly background."""
    edges = (np.linspace(0, 1, cells + 1) - start) / (stop - start)
    return -np.diff(np.cos(np.pi * edges.clip(0, 1)))


def _best_object(snapshot: Snapshot, picture: Image.Image) -> Array:
    from findling.stages.lod.objects import Objects  # loads numba, which a box does not need
    from findling.stages.lod.proposals import Proposals
    from findling.stages.lod.trees import Tree

    described, settings = _describe(snapshot, picture), snapshot.record.settings
    (rows, columns), tokens = described[stored.GRID].tolist(), described[stored.TOKENS]
    regions = Proposals(**settings["proposals"]).regions(unpack_tokens(tokens), columns)
    tree = Tree((rows, columns), tokens, regions[stored.CELL_ORDER], regions[stored.REGION_RANGE])
    model = snapshot.table("foreground")[0].read(stored.FOREGROUND_MODEL)
    objects = Objects(**settings["objects"])
    return np.asarray(objects.find(tree, model, *picture.size)[EMBEDDING][:1])
