"""Reads the table of objects that every method ends in: by image, by unit or by id."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject, image_and_rank, object_id
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.ingest.catalog import frame_seconds, rows_at
from findling.stages.instances import Instances
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import Status
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Floats, Integers, offsets

Rows = np.recarray[Any, Any]
"""With the columns of `_ROW`. `rows` are those in the unit, and `categories` are merged."""
_ROW = [("rows", "i8"), ("ids", "i8"), ("images", "i8"), ("scores", "f8"), ("categories", "i8")]
_UNCHANGED = Names()


def images_in(snapshot: Snapshot, ids: Sequence[int], min_score: float = 0) -> Iterator[FoundImage]:
    """Yield the images that were read among `ids`, which must lie in one unit of the objects."""
    objects, wanted = snapshot.table("objects"), np.array(ids)
    index = ids[0] // objects.span
    unit = objects[index]
    first_rows = offsets(unit.read(arrays.OBJECT_COUNT))
    first_bytes = offsets(unit.read(arrays.MASK_BYTE_COUNT))
    specs = (arrays.BOX, arrays.SCORE, arrays.EMBEDDING, arrays.MASK_SHAPE)
    columns, bits = {spec: unit.view(spec) for spec in specs}, unit.view(arrays.MASK_BITS)
    categories = snapshot.table("categories")[index].read(arrays.CATEGORY)
    keys = snapshot.catalog.at(arrays.KEY, wanted).tolist()
    statuses = snapshot.images.at(arrays.STATUS, wanted)
    sizes = snapshot.images.at(arrays.GEOMETRY, wanted).tolist()
    frames = rows_at(snapshot.catalog, wanted) if snapshot.catalog.total("frames") else []
    times = {frame.key: frame_seconds(frame) for frame in frames}
    for image_id, key, status, (width, height, _) in zip(ids, keys, statuses, sizes, strict=True):
        if status != Status.OK:
            continue
        row = image_id % objects.span
        scores = columns[arrays.SCORE][first_rows[row] : first_rows[row + 1]]
        ranks = np.flatnonzero(scores >= np.float64(min_score))
        ranks = ranks[np.argsort(-scores[ranks], kind="stable")]  # corrections are out of order
        span = slice(first_rows[row], first_rows[row] + ranks.max(initial=-1) + 1)
        stored = {spec: column[span] for spec, column in columns.items()}
        stored[arrays.MASK_BITS] = bits[first_bytes[row] : first_bytes[row + 1]]
        found = as_found_objects(image_id, Instances.from_arrays(stored, categories[span]))
        best_first = tuple(found[rank] for rank in ranks)
        yield FoundImage(image_id, key, width, height, best_first, times.get(key))


def as_found_objects(image_id: int, found: Instances) -> tuple[FoundObject, ...]:
    """Return a view of each row. The rows must be categorised, and begin with the image's best."""
    assert found.categories is not None
    ids = (object_id(image_id, rank) for rank in range(len(found)))
    boxes, scores = map(tuple, found.boxes.tolist()), found.scores.tolist()
    categories = found.categories.tolist()
    return tuple(map(FoundObject, ids, boxes, scores, categories, found.embeddings, found.masks))


def select(snapshot: Snapshot, index: int, names: Names = _UNCHANGED, min_score: float = 0) -> Rows:
    """Return a unit's objects that reach `min_score` and are not dropped, by image, best first."""
    objects = snapshot.table("objects")
    counts = objects[index].read(arrays.OBJECT_COUNT)
    scores = objects[index].read(arrays.SCORE).astype(np.float64)
    categories = snapshot.table("categories")[index].read(arrays.CATEGORY)
    rows = np.flatnonzero((scores >= min_score) & ~np.isin(categories, list(names.drop)))
    images = np.repeat(np.arange(len(counts)), counts)[rows]
    rows = rows[np.lexsort((-scores[rows], images))]
    ids = object_id(index * objects.span + images, rows - offsets(counts)[images])
    distinct, which = np.unique(categories[rows], return_inverse=True)
    merged = np.array([names.merged(category) for category in distinct.tolist()], np.int64)
    columns = [rows, ids, index * objects.span + images, scores[rows], merged[which]]
    return np.rec.fromarrays(columns, _ROW)


def embedding_channels(snapshot: Snapshot) -> int:
    units = snapshot.table("objects").record.units
    return max(unit.shapes[arrays.EMBEDDING.name][1] for unit in units)


def embeddings_of(snapshot: Snapshot, ids: Integers) -> Floats:
    objects = snapshot.table("objects")
    images, ranks = image_and_rank(ids)
    for absent in ids[(ids < 0) | (images >= objects.rows(arrays.OBJECT_COUNT))]:
        raise no_such_object(absent)
    embeddings = np.empty((len(ids), embedding_channels(snapshot)), np.float32)
    for index, places in objects.units_of(images).items():
        counts, rows = objects[index].read(arrays.OBJECT_COUNT), images[places] % objects.span
        for absent in ids[places][ranks[places] >= counts[rows]]:
            raise no_such_object(absent)
        stored = objects[index].read(arrays.EMBEDDING, offsets(counts)[rows] + ranks[places])
        embeddings[places] = l2_normalise(stored)
    return embeddings


def no_such_object(number: int) -> UsageError:
    return UsageError(f"There is no object {number}.", "Ids are the index of `objects()`.")
