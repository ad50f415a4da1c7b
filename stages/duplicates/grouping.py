"""Groups of images that are copies of each other, directly or through others."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from findling.stages.duplicates.candidates import VIEWS, WORDS, closest, sketches
from findling.stages.duplicates.comparison import are_copies
from findling.storage_schemas.arrays import HASHES, STATUS, THUMBNAIL, TINT, Status
from findling.storage_schemas.tables import Table

PAIRS_IN_MEMORY = 150_000
"""Their thumbnails take at most 350 MB, and one pass over the store."""
PAIRS_AT_ONCE = 2048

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
    if any(THUMBNAIL.name not in unit.shapes for unit in images.record.units):
        return groups
    views = np.empty((len(ids), len(VIEWS), WORDS), np.uint64)
    for places, thumbnails in images.scattered(THUMBNAIL, ids):
        views[places] = sketches(thumbnails)
    while len(asking):
        candidates, view = closest(views, asking, groups)
        pairs, pair_views = _pairs(candidates, view)
        joined = groups[pairs[_confirmed(images, ids[pairs], pair_views)]]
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


def _confirmed(images: Table, pairs: Ids, views: NDArray[np.int32]) -> NDArray[np.bool_]:
    verdicts = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), PAIRS_IN_MEMORY):
        ids, rows = np.unique(pairs[start : start + PAIRS_IN_MEMORY], return_inverse=True)
        rows = rows.reshape(-1, 2)
        thumbnails, tints = images.at(THUMBNAIL, ids), images.at(TINT, ids)
        for first in range(0, len(rows), PAIRS_AT_ONCE):
            some = rows[first : first + PAIRS_AT_ONCE]
            at = slice(start + first, start + first + len(some))
            verdicts[at] = are_copies(thumbnails, tints, some, VIEWS[views[at]])
        del thumbnails, tints
    return verdicts
