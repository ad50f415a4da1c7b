"""Counts all objects of a store, and chooses those that the gallery has pictures of.

A *level* is a score in hundredths, which is one step of the gallery's slider. An object is
*accepted* if it reaches `start`, the level at which the slider starts.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.pipeline.report.embeddings import nearest
from findling.pipeline.snapshot.object_table import embeddings_of, images_in, select
from findling.pipeline.snapshot.objects import FoundImage, image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import OBJECT_COUNT, STATUS, Status
from findling.storage_schemas.schemas.spec import Array

LEVELS = 101
SAMPLED_UNITS = 64
"""Samples come from at most this many units, so that a huge store is not read whole."""
EXAMPLES = 8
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

Ids = NDArray[np.int64]


def level_of(scores: ArrayLike) -> NDArray[np.int64]:
    """Return the highest level that each score reaches, comparing as `export --min-score` does."""
    steps = np.arange(LEVELS) / (LEVELS - 1)
    return np.searchsorted(steps, np.asarray(scores, np.float64), side="right") - 1


class Sample:
    """Counts a store one unit at a time. `groups` are the images' groups of near-duplicates."""

    def __init__(self, snapshot: Snapshot, groups: Ids, start: int) -> None:
        objects = snapshot.table("objects")
        self.snapshot, self.groups, self.start, self.span = snapshot, groups, start, objects.span
        spread = np.linspace(0, len(objects) - 1, min(len(objects), SAMPLED_UNITS))
        self.units: list[int] = spread.round().astype(int).tolist()
        self.best_levels = np.zeros(LEVELS, np.int64)
        """The number of images whose best object is at each level."""
        self.accepted = np.zeros(objects.rows(OBJECT_COUNT), np.uint32)
        """By image id: the number of accepted objects."""
        histograms: dict[int, Array] = defaultdict(lambda: np.zeros(LEVELS, np.int64))
        examples: Array = select(snapshot, 0)[:0]
        for index in range(len(objects)):
            found = select(snapshot, index)
            levels = level_of(found.scores)
            bins = np.unique_counts(found.categories * LEVELS + levels)
            for code, count in zip(bins.values.tolist(), bins.counts.tolist(), strict=True):
                histograms[code // LEVELS][code % LEVELS] += count
            firsts = np.unique(found.images, return_index=True)[1]
            self.best_levels += np.bincount(levels[firsts], minlength=LEVELS)
            np.add.at(self.accepted, found.images[levels >= start], 1)
            rows = np.concatenate([examples, found])
            is_costly = ~np.isin(rows["images"] // self.span, self.units)
            examples = _best_examples(rows, is_costly, level_of(rows["scores"]) < start)

        by_size = sorted(histograms, key=lambda each: (-histograms[each][start:].sum(), each))
        self.by_category = {category: histograms[category] for category in by_size}
        """A histogram of levels for each category, in falling order of accepted objects."""
        ranks = {category: rank for rank, category in enumerate(by_size)}
        category_ranks = np.array([ranks[each] for each in examples["categories"].tolist()])
        order = np.lexsort((category_ranks, _rank_in_category(examples)))
        self.examples: list[int] = examples["images"][order].tolist()
        """Ids of images: one for each category, largest first, then a second, and so on."""

    def rare(self) -> tuple[dict[int, float], int]:
        """Return rare objects' mean similarity to their neighbours, and how many were searched.

        At most a fifth of the accepted objects are rare. Neighbours in near-duplicates are ignored.
        """
        random, parts = np.random.default_rng(0), []
        available = sum(int(self.accepted[i * self.span :][: self.span].sum()) for i in self.units)
        for found in (select(self.snapshot, index) for index in self.units):
            is_drawn = random.random(len(found)) * available < MAX_SEARCHED
            parts.append(found.ids[is_drawn & (level_of(found.scores) >= self.start)])
        if not len(ids := np.concatenate(parts)):
            return {}, 0
        vectors, groups = embeddings_of(self.snapshot, ids), self.groups[image_and_rank(ids)[0]]
        compared = random.permutation(len(ids))[:MAX_COMPARED]
        _, similarity = nearest(vectors, vectors[compared], NEIGHBOURS, groups, groups[compared])
        means = np.ma.masked_invalid(similarity).mean(axis=1).filled(0)
        rarest = np.argsort(means, kind="stable")[: min(MAX_RARE, -(-len(ids) // 5))]
        rarest = rarest[means[rarest] <= RARE_BELOW * np.median(means)]
        return dict(zip(ids[rarest].tolist(), means[rarest].tolist(), strict=True)), len(ids)

    def choose(self, corrected: Iterable[int], rare: Iterable[int], max_images: int) -> list[int]:
        """Divide `max_images` among the views; return rising ids. Crowded ones count as several."""
        ids = np.flatnonzero(self.snapshot.images.read(STATUS) == Status.OK)
        if len(ids) <= max_images and self.accepted.sum() <= max_images * OBJECTS_PER_IMAGE:
            return list(ids.tolist())
        ids = ids[np.isin(ids // self.span, self.units)]
        shares: list[tuple[float, Iterable[int]]] = [
            (1.0, corrected),
            (0.4, self.examples),
            (0.1, (image_and_rank(object_id)[0] for object_id in rare)),
            (0.1, _duplicates(self.groups)),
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
                    spent += max(1, int(self.accepted[image]) / OBJECTS_PER_IMAGE)
        return sorted(chosen)

    def read(self, ids: list[int], max_images: int) -> tuple[int, set[int], Iterator[FoundImage]]:
        """Return the lowest level shown, the ids of the categories' examples, and the images."""
        units = {index: list(own) for index, own in groupby(ids, lambda image: image // self.span)}
        parts = (select(self.snapshot, index) for index in units or [0])
        rows = np.concatenate([found[np.isin(found.images, ids)] for found in parts])
        at_least = np.bincount(level_of(rows["scores"]), minlength=LEVELS)[::-1].cumsum()[::-1]
        # Candidates below the starting score outnumber the rest, and are seldom looked at.
        budget = max(MIN_OBJECT_BUDGET, 2 * at_least[self.start])
        floor = min(self.start, int((at_least > min(budget, max_images * OBJECTS_PER_IMAGE)).sum()))
        images = (images_in(self.snapshot, own, floor / (LEVELS - 1)) for own in units.values())
        return floor, set(_best_examples(rows)["ids"].tolist()), chain.from_iterable(images)


def _best_examples(rows: Array, *avoided: Array) -> Array:
    """Keep each category's best objects, at most one per image. `avoided` ones come last."""
    rows = rows[np.lexsort((rows["images"], -rows["scores"], *avoided, rows["categories"]))]
    pairs = (rows["images"] << 32) + rows["categories"]
    rows = rows[np.sort(np.unique(pairs, return_index=True)[1])]
    return rows[_rank_in_category(rows) < EXAMPLES]


def _rank_in_category(rows: Array) -> NDArray[np.int64]:
    """The rows must be sorted by category."""
    return np.arange(len(rows)) - np.searchsorted(rows["categories"], rows["categories"])


def _duplicates(groups: Ids) -> Iterator[int]:
    """Yield the first members of each group, largest group first."""
    sizes = np.bincount(groups)
    firsts = np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]
    members = (np.flatnonzero(groups == first)[:DUPLICATES_PER_GROUP].tolist() for first in firsts)
    return chain.from_iterable(members)
