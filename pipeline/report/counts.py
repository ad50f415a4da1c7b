"""Counts all objects of a store by category and score, one unit at a time.

A *level* is a score in hundredths, which is one step of the gallery's slider. An object is
*accepted* if it reaches `start`, the level at which the slider starts.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import OBJECT_COUNT
from findling.storage_schemas.schemas.spec import Array

LEVELS = 101
SAMPLED_UNITS = 64
"""Samples come from at most this many units, so that a huge store is not read whole."""
EXAMPLES = 8

Ids = NDArray[np.int64]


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
