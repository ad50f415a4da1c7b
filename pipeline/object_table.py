"""Reads the table of objects that every method ends in: by image, by unit or by id."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.found import FoundImage, FoundObject, object_id
from findling.pipeline.names import Names
from findling.pipeline.snapshot import Snapshot
from findling.storage_schemas import arrays
from findling.storage_schemas.arrays import MOST_OBJECTS, Status
from findling.storage_schemas.encodings import unit_length, unpack_masks
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.spec import offsets, split


def images_in(snapshot: Snapshot, ids: range, min_score: float = 0) -> Iterator[FoundImage]:
    """Yield the images that were read among `ids`, which must lie in one unit of the objects."""
    objects = snapshot.table("objects")
    index, first = divmod(ids.start, objects.span)
    unit = objects[index]
    bounds = offsets(unit.read(arrays.OBJECT_COUNT))[first:]
    bits = split(unit.read(arrays.MASK_BITS), unit.read(arrays.MASK_BYTE_COUNT))[first:]
    specs = (arrays.BOX, arrays.SCORE, arrays.EMBEDDING, arrays.MASK_SHAPE)
    boxes, scores, embeddings, shapes = map(unit.read, specs)
    categories = snapshot.table("categories")[index].read(arrays.CATEGORY)
    keys = snapshot.catalog.at(arrays.KEY, np.array(ids))
    statuses = snapshot.images.per_image(arrays.STATUS, ids)
    for row, (width, height, _) in enumerate(snapshot.images.per_image(arrays.GEOMETRY, ids)):
        if statuses[row] != Status.OK:
            continue
        enough = scores[bounds[row] : bounds[row + 1]] >= np.float64(min_score)
        own = slice(bounds[row], bounds[row] + np.count_nonzero(enough))  # the best come first
        found = map(
            FoundObject,
            range(object_id(ids[row], 0), object_id(ids[row] + 1, 0)),
            map(tuple, boxes[own].tolist()),
            scores[own].tolist(),
            categories[own].tolist(),
            unit_length(embeddings[own]),
            unpack_masks(shapes[own], bits[row]),
        )
        yield FoundImage(ids[row], str(keys[row]), int(width), int(height), tuple(found))


@dataclass(frozen=True)
class Selection:
    """Some objects of one unit, in their order."""

    rows: NDArray[np.int64]
    ids: NDArray[np.int64]
    scores: NDArray[np.float64]
    categories: NDArray[np.int64]
    """As merged by the names."""


def select(snapshot: Snapshot, index: int, names: Names, min_score: float) -> Selection:
    """Return the objects of a unit that score enough, and that the names do not drop."""
    objects = snapshot.table("objects")
    counts = objects[index].read(arrays.OBJECT_COUNT)
    scores = objects[index].read(arrays.SCORE).astype(np.float64)
    categories = snapshot.table("categories")[index].read(arrays.CATEGORY)
    rows = np.flatnonzero((scores >= min_score) & ~np.isin(categories, list(names.drop)))
    images = np.repeat(np.arange(len(counts)), counts)[rows]
    ids = (index * objects.span + images) * MOST_OBJECTS + rows - offsets(counts)[images]
    distinct, which = np.unique(categories[rows], return_inverse=True)
    merged = np.array([names.merged(category) for category in distinct.tolist()], np.int64)
    return Selection(rows, ids, scores[rows], merged[which])


def embeddings_of(snapshot: Snapshot, ids: NDArray[np.int64]) -> NDArray[np.float32]:
    objects = snapshot.table("objects")
    images, ranks = np.divmod(ids, MOST_OBJECTS)
    for absent in ids[(images < 0) | (images >= objects.rows(arrays.OBJECT_COUNT))]:
        raise no_such_object(absent)
    channels = objects[0].receipt.shapes[arrays.EMBEDDING.name][1]
    embeddings = np.empty((len(ids), channels), np.float32)
    for index, places in objects.units_of(images).items():
        counts, rows = objects[index].read(arrays.OBJECT_COUNT), images[places] % objects.span
        for absent in ids[places][ranks[places] >= counts[rows]]:
            raise no_such_object(absent)
        stored = objects[index].read(arrays.EMBEDDING, offsets(counts)[rows] + ranks[places])
        embeddings[places] = unit_length(stored)
    return embeddings


def no_such_object(number: int) -> UsageError:
    return UsageError(f"There is no object {number}.", "Ids are the index of `objects()`.")
