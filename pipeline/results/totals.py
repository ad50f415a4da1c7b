"""What a finished store exports by default, counted in bounded time and memory."""

import math
from dataclasses import dataclass

import numpy as np

from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import UNCATEGORISED
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas.common import OBJECT_COUNT, SCORE

MAX_UNITS, MAX_CANDIDATES = 32, 2_000_000
"""A store with more of either is estimated from evenly spread units."""


@dataclass(frozen=True)
class Totals:
    objects: int
    uncategorised: int
    categories: int
    """From a sample, a lower bound."""
    empty_images: int
    is_exact: bool


def totals(snapshot: Snapshot) -> Totals:
    table = snapshot.table("objects")
    snapshot.manifest("categories")  # read once, and not by each thread
    step = math.ceil(max(len(table) / MAX_UNITS, table.rows(SCORE) / MAX_CANDIDATES))
    units, least = range(min(step, len(table)) // 2, len(table), step), snapshot.record.label_score
    parts = concurrently(lambda index: select(snapshot, index, min_score=least), units)
    categories = np.concatenate([part.categories for part in parts])
    with_objects = sum(len(np.unique(part.images)) for part in parts)
    sampled = sum(table[index].metadata.shapes[OBJECT_COUNT.name][0] for index in units)
    factor = table.rows(OBJECT_COUNT) / sampled
    return Totals(
        objects=round(factor * len(categories)),
        uncategorised=round(factor * int((categories == UNCATEGORISED).sum())),
        categories=len(np.setdiff1d(categories, UNCATEGORISED)),
        empty_images=max(snapshot.record.images.ok - round(factor * with_objects), 0),
        is_exact=len(units) == len(table),
    )
