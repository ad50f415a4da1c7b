"""Groups of images, each made of its largest image and the copies of that one."""

import tempfile
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from findling.stages.duplicates.candidates import (
    CANDIDATES,
    VIEWS,
    WORDS,
    closest,
    foreground_sketches,
    likeliest_view,
    sketches,
)
from findling.stages.duplicates.comparison import mismatches
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas.common import (
    GEOMETRY,
    HASHES,
    STATUS,
    THUMBNAIL,
    TINT,
    Status,
)
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table

BATCH = 512
EXAMPLES = 256
"""Frames from which a scene's background is taken."""
PATIENT_ROUNDS = 4

Ids = NDArray[np.int64]
Mismatches = NDArray[np.float64]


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


@dataclass(frozen=True)
class _Pictures:
    thumbnails: Array
    tints: Array
    row: Ids
    """Where each image is in those two."""
    views: NDArray[np.uint64]

    def compare(self, pairs: Ids) -> Mismatches:
        found = np.empty(len(pairs))
        for some in _batches(len(pairs)):
            view = likeliest_view(*self.views[pairs[some].T])
            rows = self.row[np.where(view[:, None] < 0, pairs[some, ::-1], pairs[some])]
            guesses = VIEWS[np.maximum(view, ~view)]
            found[some] = mismatches(self.thumbnails, self.tints, rows, guesses)
        return found


def _near_groups(images: Table, ids: Ids) -> Ids:
    everyone = np.arange(len(ids))
    if len(ids) < 2:
        return everyone
    ascending, row = np.unique(ids, return_inverse=True)
    thumbnails, tints = (_spilled(images, spec, ascending) for spec in (THUMBNAIL, TINT))
    views = np.empty((len(ids), len(VIEWS), WORDS), np.uint64)
    for some in _batches(len(ids)):
        views[some] = sketches(thumbnails[row[some]])
    pictures = _Pictures(thumbnails, tints, row, views)
    pairs, mismatch = _alike(pictures, everyone, views, everyone)

    # The frames of a fixed camera have nearly one sketch, and would crowd out each other's copies.
    chains, scenes = _components(pairs[mismatch <= 1], len(ids)), _components(pairs, len(ids))
    variety = np.bincount(scenes[np.unique(chains, return_index=True)[1]])
    frames = np.flatnonzero(variety[scenes] > CANDIDATES)
    if len(frames):
        foregrounds = _foregrounds(thumbnails, row[frames], scenes[frames])
        more, theirs = _alike(pictures, frames, foregrounds, chains[frames])
        pairs, mismatch = np.vstack([pairs, more]), np.append(mismatch, theirs)

    links = pairs[np.argsort(mismatch, kind="stable")[: np.count_nonzero(mismatch <= 1)]]
    pixels = images.read(GEOMETRY)[ids, :2].prod(axis=1, dtype=np.int64)
    return _without_chains(pictures, links, pixels)


def _alike(
    pictures: _Pictures, among: Ids, views: NDArray[np.uint64], groups: Ids
) -> tuple[Ids, Mismatches]:
    """Return pairs that show one scene, of those whose `views` are close and `groups` differ.

    An image whose candidates were all copies may have more, and asks again.
    """
    asking, found = np.arange(len(among)), []
    while len(asking):
        candidates = closest(views, asking, groups)
        pairs = _pairs(candidates)
        mismatch = pictures.compare(among[pairs])
        found.append((among[pairs[mismatch < np.inf]], mismatch[mismatch < np.inf]))
        groups = _components(groups[pairs[mismatch <= 1]], len(pictures.row))[groups]
        asking = np.flatnonzero(
            ((candidates >= 0) & (groups[candidates] == groups[:, None])).all(1)
        )
    return np.vstack([pairs for pairs, _ in found]), np.hstack([each for _, each in found])


def _foregrounds(thumbnails: Array, rows: Ids, scenes: Ids) -> NDArray[np.uint64]:
    views, order = np.empty((len(rows), 1, WORDS), np.uint64), np.argsort(scenes, kind="stable")
    for scene in np.split(order, np.flatnonzero(np.diff(scenes[order])) + 1):
        background = np.median(thumbnails[rows[scene[:EXAMPLES]]], axis=0).astype(np.uint8)
        for some in _batches(len(scene)):
            views[scene[some]] = foreground_sketches(thumbnails[rows[scene[some]]], background)
    return views


def _without_chains(pictures: _Pictures, links: Ids, pixels: Ids) -> Ids:
    """Return the image that leads each image's group, given pairs of copies, the closest first.

    The largest of each linked set takes its own copies, and the rest start again.
    """
    count, rounds = len(pixels), 0
    leaders = np.arange(count)
    while len(links):
        linked = np.unique(links)
        linked = linked[np.argsort(-pixels[linked], kind="stable")]
        sets = _components(links, count)[linked]
        _, first, which = np.unique(sets, return_index=True, return_inverse=True)
        pairs = np.stack([linked[first][which], linked], axis=1)
        taken = (pairs[:, 0] == linked) | np.isin(_codes(pairs), _codes(links))
        taken[~taken] = pictures.compare(pairs[~taken]) <= 1
        leaders[linked[taken]] = pairs[taken, 0]
        links, rounds = links[~np.isin(links, linked[taken]).any(axis=1)], rounds + 1
        if rounds >= PATIENT_ROUNDS:  # a long chain, such as a video, would take a round a group
            links = links[: len(links) - len(links) // 4]
    return leaders


def _components(links: Ids, count: int) -> Ids:
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _codes(pairs: Ids) -> Ids:
    """Return a number for each pair, whichever way round it is."""
    return np.asarray(pairs.min(axis=1) << 32 | pairs.max(axis=1))


def _pairs(candidates: NDArray[np.int32]) -> Ids:
    """Return each candidate pair once."""
    found = candidates >= 0
    pairs = np.stack([np.nonzero(found)[0], candidates[found]], axis=1)
    return pairs[np.unique(_codes(pairs), return_index=True)[1]]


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
