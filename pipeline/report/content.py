"""What the page is told, as JSON. It names images and objects by their place in its own lists."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.report.counts import Census, level_of
from findling.pipeline.report.embeddings import Embeddings, centres, lay_out, nearest
from findling.pipeline.report.pictures import Drawn
from findling.pipeline.report.rarity import Rare
from findling.pipeline.snapshot.file_statuses import image_statuses, unread_files
from findling.pipeline.snapshot.objects import (
    UNCATEGORISED,
    FileStatus,
    FoundObject,
    image_and_rank,
)
from findling.pipeline.snapshot.snapshot import Snapshot

SIMILAR_OBJECTS = 16
SIMILAR_CATEGORIES = 5
MAX_FILES = 1000

Json = dict[str, Any]


@dataclass(frozen=True)
class Shown:
    """The images that were drawn, by key, and all their objects, best first."""

    drawn: list[Drawn]
    start: int

    @cached_property
    def objects(self) -> list[FoundObject]:
        found = (each for entry in self.drawn for each in entry.image.objects)
        return sorted(found, key=lambda each: -each.score)

    @cached_property
    def levels(self) -> NDArray[np.int64]:
        return level_of([found.score for found in self.objects])

    @cached_property
    def homes(self) -> NDArray[np.int64]:
        places = {entry.image.id: place for place, entry in enumerate(self.drawn)}
        return np.array([places[image_and_rank(found.id)[0]] for found in self.objects], np.int64)

    @cached_property
    def embeddings(self) -> Embeddings:
        rows = [found.embedding for found in self.objects]
        return np.stack(rows) if rows else np.zeros((0, 1), np.float32)

    @cached_property
    def categories(self) -> tuple[NDArray[np.int64], NDArray[np.int64], Embeddings]:
        """The ids that occur, each object's place among them, and their centres."""
        ids, members = np.unique_inverse(np.array([o.category for o in self.objects], np.int64))
        # By score, since weak candidates can outnumber a category's objects many times over.
        weights = np.array([found.score for found in self.objects], np.float32)
        return ids, members, centres(self.embeddings, members, weights)


def image_columns(shown: Shown, groups: NDArray[np.int64]) -> Json:
    images = [entry.image for entry in shown.drawn]
    own_groups = groups[[image.id for image in images]]
    return {
        "id": [image.id for image in images],
        "key": [image.key for image in images],
        "width": [image.width for image in images],
        "height": [image.height for image in images],
        "note": [entry.note for entry in shown.drawn],
        "problem": [entry.problem for entry in shown.drawn],
        "twinGroup": own_groups.tolist(),
        "twinCount": np.bincount(groups)[own_groups].tolist(),
    }


def object_columns(shown: Shown) -> Json:
    _, members, means = shown.categories
    places = lay_out(shown.embeddings, int((shown.levels >= shown.start).sum()))
    return {
        "id": [found.id for found in shown.objects],
        "home": shown.homes.tolist(),
        "level": shown.levels.tolist(),
        "category": [found.category for found in shown.objects],
        "box": [[round(edge) for edge in found.box] for found in shown.objects],
        "place": np.round(places, 4).tolist(),
        "typicality": _percent((shown.embeddings * means[members]).sum(axis=1)),
    }


def category_rows(shown: Shown, census: Census) -> list[Json]:
    ids, _, means = shown.categories
    near, similarity = nearest(
        means,
        means,
        SIMILAR_CATEGORIES,
        barred=lambda rows: (ids[rows, None] == ids) | (ids == UNCATEGORISED),
    )
    alike = {
        category: ids[near[row][np.isfinite(similarity[row])]].tolist()
        for row, category in enumerate(ids.tolist())
    }
    return [
        {
            "id": category,
            "levels": np.flatnonzero(counts).tolist(),
            "counts": counts[counts > 0].tolist(),
            "alike": alike.get(category, []),
        }
        for category, counts in census.by_category.items()
    ]


def rare_rows(shown: Shown, rare: Rare) -> list[tuple[int, int]]:
    """Return (object, likeness in percent), rarest first."""
    places = {found.id: place for place, found in enumerate(shown.objects)}
    pairs = rare.likeness.items()
    return [(places[each], round(100 * likeness)) for each, likeness in pairs if each in places]


def details(shown: Shown) -> Json:
    """Return each object's outline, and its similar objects in other images."""
    outlines = {
        found.id: path
        for entry in shown.drawn
        for found, path in zip(entry.image.objects, entry.outlines, strict=True)
    }
    # An object is only shown while the slider is at or below its own level.
    least = np.minimum(shown.levels, shown.start)
    near, similarity = nearest(
        shown.embeddings,
        shown.embeddings,
        SIMILAR_OBJECTS,
        barred=lambda rows: (
            (shown.homes[rows, None] == shown.homes) | (shown.levels < least[rows, None])
        ),
    )
    are_real = np.isfinite(similarity)
    return {
        "outline": [outlines[found.id] for found in shown.objects],
        "similar": [row[real].tolist() for row, real in zip(near, are_real, strict=True)],
        "similarity": [_percent(row[real]) for row, real in zip(similarity, are_real, strict=True)],
    }


def file_lists(snapshot: Snapshot) -> Json:
    """Return how many files failed and were skipped, and the first of each with its reason."""

    def listed(status: str) -> Iterable[FileStatus]:
        yield from image_statuses(snapshot.catalog, snapshot.images, status)
        yield from unread_files(snapshot.table("catalog", "unread"))

    counts = snapshot.record.images
    return {
        status: {
            "count": count,
            "first": heapq.nsmallest(
                MAX_FILES, ((f.key, f.reason) for f in listed(status) if f.status == status)
            ),
        }
        for status, count in (("failed", counts.failed), ("skipped", counts.skipped))
    }


def _percent(values: NDArray[np.float32]) -> list[int]:
    return [round(100 * value) for value in values.tolist()]
