"""Exact nearest-neighbour search: compares a query with every object, one unit at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.method import Box
from findling.pipeline.search.query import Query
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import areas, pairwise_intersection
from findling.storage_schemas.schemas.common import BOX, EMBEDDING, KEY
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.units import Unit

MAX_OVERLAP = 0.5
"""A box is suppressed if it shares more than this of the smaller area with a better match."""
_ROWS_AT_ONCE = 2048
"""A unit can hold 100,000 candidates, and a bucket's units are compared several at a time."""


@dataclass(frozen=True)
class Match:
    key: str
    box: Box
    similarity: float
    """The cosine of its embedding and the closest example's."""
    id: int
    score: float
    category: int
    name: str


def nearest(
    snapshot: Snapshot,
    query: Query,
    names: Names,
    min_score: float,
    count: int | None,
    floor: float,
) -> list[Match]:
    """Return the best `count`, or all, of those whose similarity is at least `floor`.

    Ties go to the examples' own images, and then to stored order.
    """

    def compare(unit: Unit) -> NDArray[np.float64]:
        stored = unit.view(EMBEDDING)
        cosines = np.empty(len(stored))
        for first in range(0, len(stored), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            cosines[rows] = (l2_normalise(stored[rows]) @ query.embeddings.T).max(axis=1)
        return np.asarray(cosines.round(4))

    def sort_key(found: Match) -> tuple[float, bool, int, int]:
        image, rank = image_and_rank(found.id)
        return -found.similarity, image not in query.image_ids, image, rank

    def in_unit(index: int, similarities: NDArray[np.float64]) -> Iterator[Match]:
        """Yield matches, best first, after greedy NMS in each image. They have no keys yet."""
        chosen = select(snapshot, index, names, min_score)
        boxes = snapshot.table("objects")[index].read(BOX, chosen.rows)
        similarities, sizes = similarities[chosen.rows], areas(boxes)
        images = image_and_rank(chosen.ids)[0]
        order = np.lexsort((~np.isin(images, query.image_ids), -similarities))
        kept: dict[int, list[int]] = {}
        for row in order[similarities[order] >= floor]:
            others = kept.setdefault(images[row], [])
            shared = pairwise_intersection(boxes[row, None], boxes[others])
            if not (shared > MAX_OVERLAP * np.minimum(sizes[others], sizes[row])).any():
                others.append(row)
                category = int(chosen.categories[row])
                yield Match(
                    key="",
                    box=tuple(boxes[row].tolist()),
                    similarity=float(similarities[row]),
                    id=int(chosen.ids[row]),
                    score=round(float(chosen.scores[row]), 4),
                    category=category,
                    name=names.name(category),
                )

    best: list[Match] = []
    for index, similarities in enumerate(snapshot.table("objects").stream(compare)):
        if (similarities >= floor).any():
            best += islice(in_unit(index, similarities), count)
        if count and len(best) >= count:
            best = sorted(best, key=sort_key)[:count]
            floor = best[-1].similarity
    best.sort(key=sort_key)
    images = np.array([image_and_rank(found.id)[0] for found in best], np.int64)
    keys = snapshot.catalog.at(KEY, images).tolist()
    return [replace(found, key=key) for key, found in zip(keys, best, strict=True)]
