"""Chooses the images and objects that the gallery has pictures of, and reads them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from findling.pipeline.report.counts import LEVELS, Ids, StoreCounts, object_rows
from findling.pipeline.report.rarity import RareObjects
from findling.pipeline.snapshot.object_table import images_in
from findling.pipeline.snapshot.objects import FoundImage, image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import REASON

OBJECTS_PER_IMAGE = 5
"""The gallery holds about this many objects for each image that it may hold."""
DUPLICATES_PER_GROUP = 8
MIN_OBJECT_BUDGET = 1000
"""This many objects are cheap to render, so they are allowed even if few are accepted."""


@dataclass(frozen=True)
class Sample:
    images: list[int]
    """Ids, ascending."""
    floor: int
    """All their objects at or above this level are shown."""


def choose_sample(
    snapshot: Snapshot,
    counts: StoreCounts,
    rare: RareObjects,
    groups: Ids,
    start: int,
    max_images: int,
) -> Sample:
    max_objects = max_images * OBJECTS_PER_IMAGE
    if counts.is_read.sum() <= max_images and counts.accepted.sum() <= max_objects:
        images = np.flatnonzero(counts.is_read).tolist()
    else:
        images = _allocate_images(snapshot, counts, rare, groups, max_images)
    at_level = np.zeros(LEVELS, np.int64)
    for index, ids in _by_unit(snapshot, images):
        rows = object_rows(snapshot, index)
        at_level += np.bincount(rows["level"][np.isin(rows["image"], ids)], minlength=LEVELS)
    at_least = at_level[::-1].cumsum()[::-1]
    # Candidates below the starting score outnumber the rest, and are seldom looked at.
    budget = min(max_objects, max(MIN_OBJECT_BUDGET, 2 * at_least[start]))
    return Sample(images, min(start, int((at_least > budget).sum())))


def _allocate_images(
    snapshot: Snapshot, counts: StoreCounts, rare: RareObjects, groups: Ids, max_images: int
) -> list[int]:
    """Divide `max_images` among the gallery's views. A crowded image counts as several."""
    ids = np.flatnonzero(counts.is_read)
    ids = ids[np.isin(ids // snapshot.table("objects").span, counts.sampled_units)]
    shares: list[tuple[float, Iterable[int]]] = [
        (0.4, counts.examples),
        (0.1, (image_and_rank(each)[0] for each in rare.mean_similarity)),
        (0.1, _duplicates(groups)),
        (1.0, np.random.default_rng(0).permutation(ids).tolist()),
    ]
    chosen: set[int] = set()
    spent = 0.0
    for share, wanted in shares:
        limit = min(max_images, spent + share * max_images)
        for image in wanted:
            if spent >= limit:
                break
            if image not in chosen:
                chosen.add(image)
                spent += max(1, int(counts.accepted[image]) / OBJECTS_PER_IMAGE)
    return sorted(chosen)


def _duplicates(groups: Ids) -> Iterator[int]:
    """Yield the first members of each group, largest group first."""
    sizes = np.bincount(groups)
    firsts = np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]
    members = (np.flatnonzero(groups == first)[:DUPLICATES_PER_GROUP].tolist() for first in firsts)
    return chain.from_iterable(members)


def _by_unit(snapshot: Snapshot, images: list[int]) -> Iterator[tuple[int, list[int]]]:
    span = snapshot.table("objects").span
    return ((index, list(ids)) for index, ids in groupby(images, key=lambda image: image // span))


def read_sample(snapshot: Snapshot, sample: Sample) -> Iterator[tuple[FoundImage, str]]:
    """Yield each image, with its objects from the floor up, and the note on how it was read."""
    for _, ids in _by_unit(snapshot, sample.images):
        notes = dict(zip(ids, snapshot.images.at(REASON, np.array(ids)).tolist(), strict=True))
        for image in images_in(snapshot, ids, sample.floor / (LEVELS - 1)):
            yield image, notes[image.id]
