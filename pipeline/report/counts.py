"""Exact counts of a whole store, from its scores and categories alone, a unit at a time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import CATEGORY, OBJECT_COUNT, SCORE, STATUS, Status
from findling.storage_schemas.schemas.spec import Array

LEVELS = 101
"""The slider's steps: scores of 0, 0.01, … 1."""
SAMPLED_UNITS = 64
"""Units of objects that samples are drawn from, so that a huge store is not read whole."""
EXAMPLES = 8

ROW = np.dtype(
    [("image", "i8"), ("category", "i4"), ("score", "f4"), ("level", "i2"), ("sampled", "?")]
)


@dataclass(frozen=True)
class Census:
    by_category: dict[int, NDArray[np.int64]]
    """Objects at each level. The category with most accepted objects comes first."""
    best_levels: NDArray[np.int64]
    """Images whose best object is at each level."""
    is_read: NDArray[np.bool_]
    accepted: NDArray[np.uint8]
    """Both by image id: whether it was read, and its objects at or above the starting level."""
    sampled_units: list[int]
    examples: list[int]
    """Images that show the categories: one of each, largest first, then a second of each…"""


def level_of(scores: ArrayLike) -> NDArray[np.int64]:
    """Return the highest step that each score reaches, comparing as `export --min-score` does."""
    steps = np.arange(LEVELS) / (LEVELS - 1)
    return np.searchsorted(steps, np.asarray(scores, np.float64), side="right") - 1


def object_rows(snapshot: Snapshot, index: int) -> Array:
    """Return a `ROW` for each object of a unit."""
    objects = snapshot.table("objects")
    counts, scores = objects[index].read(OBJECT_COUNT), objects[index].read(SCORE)
    rows = np.zeros(len(scores), ROW)
    rows["image"] = np.repeat(index * objects.span + np.arange(len(counts)), counts)
    rows["category"] = snapshot.table("categories")[index].read(CATEGORY)
    rows["score"], rows["level"] = scores, level_of(scores)
    return rows


def take_census(snapshot: Snapshot, start: int) -> Census:
    """Count the store. Objects at or above the level `start` are called accepted."""
    objects = snapshot.table("objects")
    spread = np.linspace(0, len(objects) - 1, min(len(objects), SAMPLED_UNITS))
    sampled = spread.round().astype(int).tolist()
    counts: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros(LEVELS, np.int64))
    best_levels = np.zeros(LEVELS, np.int64)
    accepted = np.zeros(objects.rows(OBJECT_COUNT), np.uint8)
    examples = np.zeros(0, ROW)
    for index in range(len(objects)):
        rows = object_rows(snapshot, index)
        rows["sampled"] = index in sampled
        cells = np.unique_counts(rows["category"].astype(np.int64) * LEVELS + rows["level"])
        for cell, count in zip(cells.values.tolist(), cells.counts.tolist(), strict=True):
            counts[cell // LEVELS][cell % LEVELS] += count
        firsts = np.unique(rows["image"], return_index=True)[1]
        best_levels += np.bincount(rows["level"][firsts], minlength=LEVELS)
        np.add.at(accepted, rows["image"][rows["level"] >= start], 1)
        examples = _best_examples(np.concatenate([examples, rows]), start)

    by_size = sorted(counts, key=lambda category: (-counts[category][start:].sum(), category))
    places = {category: place for place, category in enumerate(by_size)}
    example_places = np.array([places[each] for each in examples["category"].tolist()])
    order = np.lexsort((example_places, _turns(examples)))
    return Census(
        {category: counts[category] for category in by_size},
        best_levels,
        np.concatenate(list(_read_flags(snapshot))),
        accepted,
        sampled,
        examples["image"][order].tolist(),
    )


def _best_examples(rows: Array, start: int) -> Array:
    """Keep each category's best objects, one an image, preferring those of the sampled units."""
    keys = (rows["image"], -rows["score"], ~rows["sampled"], rows["level"] < start)
    rows = rows[np.lexsort((*keys, rows["category"]))]
    pairs = (rows["image"] << 32) + rows["category"]
    rows = rows[np.sort(np.unique(pairs, return_index=True)[1])]
    return rows[_turns(rows) < EXAMPLES]


def _turns(rows: Array) -> NDArray[np.int64]:
    """Return each row's place in its category. Rows are sorted by category."""
    return np.arange(len(rows)) - np.searchsorted(rows["category"], rows["category"])


def _read_flags(snapshot: Snapshot) -> Iterator[NDArray[np.bool_]]:
    for unit in snapshot.images:
        (count,) = unit.metadata.shapes[STATUS.name]
        is_whole = unit.metadata.stats.get("ok") == count
        yield np.ones(count, bool) if is_whole else unit.read(STATUS) == Status.OK
