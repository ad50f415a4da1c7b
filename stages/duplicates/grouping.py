"""Groups of images that are copies of each other, directly or through others."""

import tempfile

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from findling.stages.duplicates.candidates import VIEWS, WORDS, closest, sketches
from findling.stages.duplicates.comparison import are_copies
from findling.storage_schemas.arrays import HASHES, STATUS, THUMBNAIL, TINT, Status
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table

BATCH = 512

Ids = NDArray[np.int64]


def duplicate_groups(images: Table) -> Ids:
    """Return, by image id, the lowest id in its group."""
    statuses = images.read(STATUS)
    read = np.flatnonzero(statuses == Status.OK)
    # One of each set of identical files, in an order that depends on neither keys nor ids.
    _, first, same = np.unique(images.read(HASHES)[read, 1], return_index=True, return_inverse=True)
    labels = _near_groups(images, read[first])[same]
    _, lowest, label = np.unique(labels, return_index=True, return_inverse=True)
    groups = np.arange(len(statuses))
    groups[read] = read[lowest[label]]
    return groups


def _near_groups(images: Table, ids: Ids) -> Ids:
    """Label `ids`. An image whose candidates were all copies may have more, and asks again."""
    groups = asking = np.arange(len(ids))
    if len(ids) < 2:
        return groups
    ascending, row = np.unique(ids, return_inverse=True)
    thumbnails, tints = (_spilled(images, spec, ascending) for spec in (THUMBNAIL, TINT))
    views = np.empty((len(ids), len(VIEWS), WORDS), np.uint64)
    for some in _batches(len(ids)):
        views[some] = sketches(thumbnails[row[some]])
    while len(asking):
        candidates, view = closest(views, asking, groups)
        pairs, view = _pairs(candidates, view)
        verdicts = np.zeros(len(pairs), bool)
        for some in _batches(len(pairs)):
            verdicts[some] = are_copies(thumbnails, tints, row[pairs[some]], VIEWS[view[some]])
        joined = groups[pairs[verdicts]]
        links = coo_array((np.ones(len(joined), bool), tuple(joined.T)), (len(ids), len(ids)))
        groups = connected_components(links, directed=False)[1].astype(np.int64)[groups]
        asking = np.flatnonzero(
            ((candidates >= 0) & (groups[candidates] == groups[:, None])).all(1)
        )
    return groups


def _pairs(candidates: NDArray[np.int32], view: NDArray[np.int32]) -> tuple[Ids, NDArray[np.int32]]:
    """Return each candidate pair once, as (original, copy), with the original's view."""
    found = candidates >= 0
    pairs, view = np.stack([np.nonzero(found)[0], candidates[found]], axis=1), view[found]
    pairs[view < 0] = pairs[view < 0, ::-1]
    once = np.unique(pairs.min(axis=1) * len(candidates) + pairs.max(axis=1), return_index=True)[1]
    return pairs[once], np.maximum(view, ~view)[once]


def _spilled(images: Table, spec: ArraySpec, ids: Ids) -> Array:
    """Return the rows of ascending ids, mapped from a file: they can be too many for memory."""
    try:
        with tempfile.TemporaryFile() as file:
            for _, rows in images.scattered(spec, ids):
                file.write(rows.tobytes())
            file.flush()
            return np.asarray(np.memmap(file, spec.dtype, "r", shape=(len(ids), *rows.shape[1:])))
    except OSError as error:
        raise FindlingError(
            f"Cannot keep thumbnails in {tempfile.gettempdir()}: {error.strerror}.",
            "Set TMPDIR to a folder with 1.2 kB free for each image.",
        ) from None


def _batches(count: int) -> list[slice]:
    return [slice(start, start + BATCH) for start in range(0, count, BATCH)]
