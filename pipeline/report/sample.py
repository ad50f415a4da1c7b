"""Chooses the images and objects that the gallery has pictures of, and reads them."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import numpy as np

from findling.pipeline.report.counts import LEVELS, Ids, StoreCounts, best_examples, object_rows
from findling.pipeline.snapshot.object_table import images_in
from findling.pipeline.snapshot.objects import FoundImage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import STATUS, Status

OBJECTS_PER_IMAGE = 5
"""The gallery holds about this many objects for each image that it may hold."""
DUPLICATES_PER_GROUP = 8
MIN_OBJECT_BUDGET = 1000
"""This many objects are cheap to render, so they are allowed even if few are accepted."""


def choose_images(
    snapshot: Snapshot,
    counts: StoreCounts,
    corrected: Iterable[int],
    rare: Iterable[int],
    groups: Ids,
    max_images: int,
) -> list[int]:
    """Divide `max_images` among the views, and return rising ids. Crowded ones count as several."""
    ids = np.flatnonzero(snapshot.images.read(STATUS) == Status.OK)
    if len(ids) <= max_images and counts.accepted.sum() <= max_images * OBJECTS_PER_IMAGE:
        return list(ids.tolist())
    ids = ids[np.isin(ids // snapshot.table("objects").span, counts.sampled_units)]
    shares: list[tuple[float, Iterable[int]]] = [
        (1.0, corrected),
        (0.4, counts.examples),
        (0.1, rare),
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


def read_sample(
    snapshot: Snapshot, images: list[int], start: int, max_images: int
) -> tuple[int, set[int], Iterator[FoundImage]]:
    """Return the lowest level shown, the ids of the categories' examples, and the images."""
    span = snapshot.table("objects").span
    units = {index: list(ids) for index, ids in groupby(images, key=lambda image: image // span)}
    parts = (object_rows(snapshot, index) for index in units or [0])
    rows = np.concatenate([each[np.isin(each["image"], images)] for each in parts])
    at_least = np.bincount(rows["level"], minlength=LEVELS)[::-1].cumsum()[::-1]
    # Candidates below the starting score outnumber the rest, and are seldom looked at.
    budget = min(max_images * OBJECTS_PER_IMAGE, max(MIN_OBJECT_BUDGET, 2 * at_least[start]))
    floor = min(start, int((at_least > budget).sum()))
    found = (images_in(snapshot, ids, floor / (LEVELS - 1)) for ids in units.values())
    return floor, set(best_examples(rows)["id"].tolist()), chain.from_iterable(found)
