"""Compares a query with every object, a unit at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.method import Box
from findling.pipeline.search.query import Query, shared_areas
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import BOX, EMBEDDING, KEY
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.units import Unit

SAME_THING = 0.5
"""Two boxes show one thing, or it and its part, if they share more than this of the smaller."""
_ROWS_AT_ONCE = 2048
"""A unit can hold 100,000 candidates, and a bucket's units are compared several at a time."""


@dataclass(frozen=True)
class Match:
    key: str
    box: Box
    similarity: float
    """The cosine of its embedding and the query's."""
    id: int
    score: float
    category: int
    name: str


def nearest(
    snapshot: Snapshot, query: Query, names: Names, count: int, min_score: float
) -> list[Match]:
    """On ties, the query's own image comes first, and then the lower id."""

    def compare(unit: Unit) -> NDArray[np.float64]:
        stored = unit.view(EMBEDDING)
        cosines = np.empty(len(stored))
        for first in range(0, len(stored), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            cosines[rows] = (l2_normalise(stored[rows]) @ query.embeddings.T).max(axis=1)
        return np.asarray(cosines.round(4))

    def place(found: _Found) -> tuple[float, bool, int]:
        return -found.similarity, found.image != query.image_id, found.id

    best: list[_Found] = []
    for index, similarities in enumerate(snapshot.table("objects").stream(compare)):
        floor = best[-1].similarity if len(best) == count else -1
        if (similarities >= floor).any():
            closest = _in_unit(snapshot, index, similarities, query, names, min_score)
            best = sorted([*best, *islice(closest, count)], key=place)[:count]
    keys = snapshot.catalog.at(KEY, np.array([found.image for found in best], np.int64)).tolist()
    return [
        Match(key, f.box, f.similarity, f.id, round(f.score, 4), f.category, names.name(f.category))
        for key, f in zip(keys, best, strict=True)
    ]


@dataclass(frozen=True)
class _Found:
    id: int
    box: Box
    similarity: float
    score: float
    category: int

    @property
    def image(self) -> int:
        return image_and_rank(self.id)[0]


def _in_unit(
    snapshot: Snapshot,
    index: int,
    similarities: NDArray[np.float64],
    query: Query,
    names: Names,
    min_score: float,
) -> Iterator[_Found]:
    """Yield the most similar first, less those that show the same thing as an earlier one."""
    chosen = select(snapshot, index, names, min_score)
    boxes = snapshot.table("objects")[index].read(BOX, chosen.rows)
    similarities, areas = similarities[chosen.rows], (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    images = image_and_rank(chosen.ids)[0]
    shown: dict[int, list[int]] = {}
    for row in np.lexsort((images != query.image_id, -similarities)):
        others = shown.setdefault(images[row], [])
        smaller = np.minimum(areas[others], areas[row])
        if not (shared_areas(boxes[others], boxes[row]) > SAME_THING * smaller).any():
            others.append(row)
            yield _Found(
                int(chosen.ids[row]),
                tuple(boxes[row].tolist()),
                float(similarities[row]),
                float(chosen.scores[row]),
                int(chosen.categories[row]),
            )
