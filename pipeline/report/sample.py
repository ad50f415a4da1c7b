"""Counts all objects of a store, and chooses those that the gallery has pictures of.

A *level* is a score in hundredths, which is one step of the gallery's slider. An object is
*accepted* if it reaches `start`, the level at which the slider starts.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.pipeline.report.embeddings import nearest
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import embeddings_of, images_in, select
from findling.pipeline.snapshot.objects import FoundImage, image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import OBJECT_COUNT, STATUS, Status
from findling.storage_schemas.schemas.spec import Array

LEVELS = 101
SAMPLED_UNITS = 64
"""Samples come from at most this many units, so that a huge store is not read whole."""
EXAMPLES = 8

Ids = NDArray[np.int64]

OBJECTS_PER_IMAGE = 5
"""The gallery holds about this many objects for each image that it may hold."""
DUPLICATES_PER_GROUP = 8
MIN_OBJECT_BUDGET = 1000
"""This many objects are cheap to render, so they are allowed even if few are accepted."""

MAX_RARE = 120
MAX_SEARCHED = 20_000
MAX_COMPARED = 5_000
NEIGHBOURS = 3
RARE_BELOW = 0.85
"""A rare object's mean similarity is at most this fraction of the median."""


@dataclass(frozen=True)
class StoreCounts:
    by_category: dict[int, NDArray[np.int64]]
    """A histogram of levels for each category, in falling order of accepted objects."""
    best_levels: NDArray[np.int64]
    """The number of images whose best object is at each level."""
    accepted: NDArray[np.uint32]
    """By image id: the number of accepted objects."""
    sampled_units: list[int]
    examples: list[int]
    """Ids of example images: one for each category, largest first, then a second, and so on."""


def level_of(scores: ArrayLike) -> NDArray[np.int64]:
    """Return the highest level that each score reaches, comparing as `export --min-score` does."""
    steps = np.arange(LEVELS) / (LEVELS - 1)
    return np.searchsorted(steps, np.asarray(scores, np.float64), side="right") - 1


def object_rows(snapshot: Snapshot, index: int) -> Array:
    """Return a record for each object of a unit."""
    found = select(snapshot, index, Names(), 0)
    columns = [found.ids, image_and_rank(found.ids)[0], found.categories, level_of(found.scores)]
    return np.rec.fromarrays([*columns, found.scores], names="id,image,category,level,score")


def count_store(snapshot: Snapshot, start: int) -> StoreCounts:
    objects = snapshot.table("objects")
    spread = np.linspace(0, len(objects) - 1, min(len(objects), SAMPLED_UNITS))
    sampled = spread.round().astype(int).tolist()
    histograms: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros(LEVELS, np.int64))
    best_levels = np.zeros(LEVELS, np.int64)
    accepted = np.zeros(objects.rows(OBJECT_COUNT), np.uint32)
    examples = object_rows(snapshot, 0)[:0]
    for index in range(len(objects)):
        rows = object_rows(snapshot, index)
        bins = np.unique_counts(rows["category"] * LEVELS + rows["level"])
        for code, count in zip(bins.values.tolist(), bins.counts.tolist(), strict=True):
            histograms[code // LEVELS][code % LEVELS] += count
        firsts = np.unique(rows["image"], return_index=True)[1]
        best_levels += np.bincount(rows["level"][firsts], minlength=LEVELS)
        np.add.at(accepted, rows["image"][rows["level"] >= start], 1)
        rows = np.concatenate([examples, rows])
        is_costly = ~np.isin(rows["image"] // objects.span, sampled)
        examples = best_examples(rows, is_costly, rows["level"] < start)

    by_size = sorted(histograms, key=lambda each: (-histograms[each][start:].sum(), each))
    ranks = {category: rank for rank, category in enumerate(by_size)}
    category_ranks = np.array([ranks[each] for each in examples["category"].tolist()])
    order = np.lexsort((category_ranks, _rank_in_category(examples)))
    by_category = {category: histograms[category] for category in by_size}
    images = examples["image"][order].tolist()
    return StoreCounts(by_category, best_levels, accepted, sampled, images)


def best_examples(rows: Array, *avoided: Array) -> Array:
    """Keep each category's best objects, at most one per image. `avoided` ones come last."""
    rows = rows[np.lexsort((rows["image"], -rows["score"], *avoided, rows["category"]))]
    pairs = (rows["image"] << 32) + rows["category"]
    rows = rows[np.sort(np.unique(pairs, return_index=True)[1])]
    return rows[_rank_in_category(rows) < EXAMPLES]


def _rank_in_category(rows: Array) -> NDArray[np.int64]:
    """The rows must be sorted by category."""
    return np.arange(len(rows)) - np.searchsorted(rows["category"], rows["category"])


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


def find_rare(
    snapshot: Snapshot, counts: StoreCounts, groups: Ids, start: int
) -> tuple[dict[int, float], int]:
    """Return mean similarities to the nearest neighbours by object id, and how many were searched.

    At most a fifth of the accepted objects are rare. Neighbours in near-duplicates are ignored.
    """
    span, random = snapshot.table("objects").span, np.random.default_rng(0)
    available = sum(int(counts.accepted[i * span :][:span].sum()) for i in counts.sampled_units)
    rows = np.concatenate(
        [
            each[(each["level"] >= start) & (random.random(len(each)) * available < MAX_SEARCHED)]
            for each in (object_rows(snapshot, index) for index in counts.sampled_units)
        ]
    )
    if not len(rows):
        return {}, 0
    embeddings, own_groups = embeddings_of(snapshot, rows["id"]), groups[rows["image"]]
    compared = random.permutation(len(rows))[:MAX_COMPARED]
    _, similarity = nearest(
        embeddings, embeddings[compared], NEIGHBOURS, own_groups, own_groups[compared]
    )
    means = np.ma.masked_invalid(similarity).mean(axis=1).filled(0)
    rarest = np.argsort(means, kind="stable")[: min(MAX_RARE, -(-len(rows) // 5))]
    rarest = rarest[means[rarest] <= RARE_BELOW * np.median(means)]
    return dict(zip(rows["id"][rarest].tolist(), means[rarest].tolist(), strict=True)), len(rows)
