"""Groups near-duplicate images. A group is its largest image and the direct copies of that one."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from findling.stages.duplicates import candidates
from findling.stages.duplicates.candidates import CANDIDATES, VIEWS, WORDS, Hashes
from findling.stages.duplicates.comparison import Floats, Ids, mismatches
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas import common
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, STATUS, THUMBNAIL, TINT
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans

BATCH = 96
"""Pairs or images at a time: few enough for their temporary arrays to stay in the cache."""
BACKGROUND_FRAMES = 256
"""A scene's background is the median of at most this many frames."""
EXACT_ITERATIONS = 4
"""After these, clustering drops the weakest quarter of the links in each iteration."""


def duplicate_groups(images: Table, joined: Iterable[tuple[int, int]] = ()) -> Ids:
    """Return, by image id, the lowest id in its group. The pairs in `joined` share one too."""
    statuses = images.read(STATUS)
    read = np.flatnonzero(statuses == common.Status.OK)
    # One of each set of identical files, in an order that depends on neither keys nor ids.
    _, first, same = np.unique(images.read(HASHES)[read, 1], return_index=True, return_inverse=True)
    copies = np.stack([read, read[first][_near_groups(images, read[first])[same]]], axis=1)
    labels = _components(np.vstack([copies, np.fromiter(joined, "2i8")]), len(statuses))
    return np.unique(labels, return_index=True)[1][labels]


@dataclass(frozen=True)
class _Thumbnails:
    thumbnails: Array
    tints: Array
    row: Ids
    """Each image's row in `thumbnails` and `tints`."""
    hashes: Hashes

    def compare(self, pairs: Ids) -> Floats:
        found = np.empty(len(pairs))
        for batch in spans(len(pairs), BATCH):
            # Whichever image has the view closest to the other's whole is taken for the original.
            first, second = self.hashes[pairs[batch].T]
            differing = np.bitwise_count(np.hstack([first ^ second[:, :1], second ^ first[:, :1]]))
            is_reversed, view = np.divmod(differing.sum(axis=2).argmin(axis=1), len(VIEWS))
            rows = self.row[np.where(is_reversed[:, None], pairs[batch, ::-1], pairs[batch])]
            found[batch] = mismatches(self.thumbnails, self.tints, rows, VIEWS[view])
        return found


def _near_groups(images: Table, ids: Ids) -> Ids:
    indices = np.arange(len(ids))
    if len(ids) < 2:
        return indices
    ascending, row = np.unique(ids, return_inverse=True)
    thumbnails, tints = (_memory_mapped(images, spec, ascending) for spec in (THUMBNAIL, TINT))
    hashes = np.empty((len(ids), len(VIEWS), WORDS), np.uint64)
    for batch in spans(len(ids), BATCH):
        hashes[batch] = candidates.perceptual_hashes(thumbnails[row[batch]])
    data = _Thumbnails(thumbnails, tints, row, hashes)
    pairs, mismatch = _scene_pairs(data, indices, hashes, indices)

    # The frames of a fixed camera have nearly the same hash, and would crowd out true copies.
    chains, scenes = _components(pairs[mismatch <= 1], len(ids)), _components(pairs, len(ids))
    variety = np.bincount(scenes[np.unique(chains, return_index=True)[1]])
    frames = np.flatnonzero(variety[scenes] > CANDIDATES)
    if len(frames):
        foregrounds = _hash_foregrounds(thumbnails, row[frames], scenes[frames])
        more, more_mismatch = _scene_pairs(data, frames, foregrounds, chains[frames])
        pairs, mismatch = np.vstack([pairs, more]), np.append(mismatch, more_mismatch)

    links = pairs[np.argsort(mismatch, kind="stable")[: np.count_nonzero(mismatch <= 1)]]
    pixels = images.read(GEOMETRY)[ids, :2].prod(axis=1, dtype=np.int64)
    return _star_clusters(data, links, pixels)


def _scene_pairs(data: _Thumbnails, among: Ids, hashes: Hashes, groups: Ids) -> tuple[Ids, Floats]:
    """Return verified (pair, 2) indices and their mismatches, among images of different `groups`.

    An image whose candidates were all copies may have more, so it is queried again.
    """
    queries, found = np.arange(len(among)), []
    while len(queries):
        nearest = candidates.nearest_candidates(hashes, queries, groups)
        pairs = np.stack([np.nonzero(nearest >= 0)[0], nearest[nearest >= 0]], axis=1)
        pairs = pairs[np.unique(_pair_keys(pairs), return_index=True)[1]]
        mismatch = data.compare(among[pairs])
        found.append((among[pairs[mismatch < np.inf]], mismatch[mismatch < np.inf]))
        groups = _components(groups[pairs[mismatch <= 1]], len(data.row))[groups]
        queries = np.flatnonzero(((nearest >= 0) & (groups[nearest] == groups[:, None])).all(1))
    return np.vstack([pairs for pairs, _ in found]), np.hstack([each for _, each in found])


def _hash_foregrounds(thumbnails: Array, rows: Ids, scenes: Ids) -> Hashes:
    hashes, order = np.empty((len(rows), 1, WORDS), np.uint64), np.argsort(scenes, kind="stable")
    for scene in np.split(order, np.flatnonzero(np.diff(scenes[order])) + 1):
        background = np.median(thumbnails[rows[scene[:BACKGROUND_FRAMES]]], axis=0).astype(np.uint8)
        for batch in np.split(scene, range(BATCH, len(scene), BATCH)):
            hashes[batch] = candidates.foreground_hashes(thumbnails[rows[batch]], background)
    return hashes


def _star_clusters(data: _Thumbnails, links: Ids, pixels: Ids) -> Ids:
    """Return each image's group leader, given (link, 2) pairs of copies, closest first.

    The largest image of each connected component takes its direct copies, and the rest are
    clustered again. So a chain of small changes does not become one group.
    """
    count, iterations = len(pixels), 0
    leaders = np.arange(count)
    while len(links):
        linked = np.unique(links)
        linked = linked[np.argsort(-pixels[linked], kind="stable")]
        sets = _components(links, count)[linked]
        _, first, which = np.unique(sets, return_index=True, return_inverse=True)
        pairs = np.stack([linked[first][which], linked], axis=1)
        taken = (pairs[:, 0] == linked) | np.isin(_pair_keys(pairs), _pair_keys(links))
        taken[~taken] = data.compare(pairs[~taken]) <= 1
        leaders[linked[taken]] = pairs[taken, 0]
        links, iterations = links[~np.isin(links, linked[taken]).any(axis=1)], iterations + 1
        if iterations >= EXACT_ITERATIONS:  # or a video would take one iteration per group
            links = links[: len(links) - len(links) // 4]
    return leaders


def _components(links: Ids, count: int) -> Ids:
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _pair_keys(pairs: Ids) -> Ids:
    """Return a number for each pair, whichever way round it is."""
    return np.asarray(pairs.min(axis=1) << 32 | pairs.max(axis=1))


def _memory_mapped(images: Table, spec: ArraySpec, ids: Ids) -> Array:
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
