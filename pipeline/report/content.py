"""Builds the page's JSON data, which refers to images and objects by index in its own lists."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.report.counts import Ids, StoreCounts, level_of
from findling.pipeline.report.embeddings import Embeddings, centroids, nearest, tsne_layout
from findling.pipeline.report.pictures import RenderedImage
from findling.pipeline.report.rarity import RareObjects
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
class GalleryContent:
    """The rendered images, sorted by key, and all their objects, best first."""

    rendered: list[RenderedImage]
    start: int

    @cached_property
    def objects(self) -> list[FoundObject]:
        found = (each for entry in self.rendered for each in entry.image.objects)
        return sorted(found, key=lambda each: -each.score)

    @cached_property
    def levels(self) -> NDArray[np.int64]:
        return level_of([found.score for found in self.objects])

    @cached_property
    def image_indices(self) -> NDArray[np.int64]:
        indices = {entry.image.id: index for index, entry in enumerate(self.rendered)}
        return np.array([indices[image_and_rank(found.id)[0]] for found in self.objects], np.int64)

    @cached_property
    def embeddings(self) -> Embeddings:
        rows = [found.embedding for found in self.objects]
        return np.stack(rows) if rows else np.zeros((0, 1), np.float32)

    @cached_property
    def categories(self) -> tuple[NDArray[np.int64], NDArray[np.int64], Embeddings]:
        """The category ids that occur, each object's index among them, and their centroids."""
        ids, members = np.unique_inverse(np.array([o.category for o in self.objects], np.int64))
        # By score, since weak candidates can outnumber a category's objects many times over.
        weights = np.array([found.score for found in self.objects], np.float32)
        return ids, members, centroids(self.embeddings, members, weights)


def image_columns(shown: GalleryContent, groups: Ids) -> Json:
    images = [entry.image for entry in shown.rendered]
    own_groups = groups[[image.id for image in images]]
    return {
        "id": [image.id for image in images],
        "key": [image.key for image in images],
        "width": [image.width for image in images],
        "height": [image.height for image in images],
        "note": [entry.note for entry in shown.rendered],
        "problem": [entry.problem for entry in shown.rendered],
        "duplicateGroup": own_groups.tolist(),
        "duplicateCount": np.bincount(groups)[own_groups].tolist(),
    }


def object_columns(shown: GalleryContent) -> Json:
    _, members, means = shown.categories
    positions = tsne_layout(shown.embeddings, int((shown.levels >= shown.start).sum()))
    return {
        "id": [found.id for found in shown.objects],
        "imageIndex": shown.image_indices.tolist(),
        "level": shown.levels.tolist(),
        "category": [found.category for found in shown.objects],
        "box": [[round(edge) for edge in found.box] for found in shown.objects],
        "place": np.round(positions, 4).tolist(),
        "typicality": _percent((shown.embeddings * means[members]).sum(axis=1)),
    }


def category_rows(shown: GalleryContent, counts: StoreCounts) -> list[Json]:
    ids, _, means = shown.categories
    near, similarity = nearest(
        means,
        means,
        SIMILAR_CATEGORIES,
        exclude=lambda rows: (ids[rows, None] == ids) | (ids == UNCATEGORISED),
    )
    alike = {
        category: ids[near[row][np.isfinite(similarity[row])]].tolist()
        for row, category in enumerate(ids.tolist())
    }
    return [
        {
            "id": category,
            "levels": np.flatnonzero(histogram).tolist(),
            "counts": histogram[histogram > 0].tolist(),
            "alike": alike.get(category, []),
        }
        for category, histogram in counts.by_category.items()
    ]


def rare_rows(shown: GalleryContent, rare: RareObjects) -> list[tuple[int, int]]:
    """Return (object index, similarity in percent), rarest first."""
    indices = {found.id: index for index, found in enumerate(shown.objects)}
    pairs = rare.mean_similarity.items()
    return [(indices[each], round(100 * value)) for each, value in pairs if each in indices]


def details(shown: GalleryContent) -> Json:
    """Return each object's outline, and its similar objects in other images."""
    outlines = {
        found.id: path
        for entry in shown.rendered
        for found, path in zip(entry.image.objects, entry.outlines, strict=True)
    }
    # An object is only shown while the slider is at or below its own level.
    min_levels = np.minimum(shown.levels, shown.start)
    near, similarity = nearest(
        shown.embeddings,
        shown.embeddings,
        SIMILAR_OBJECTS,
        exclude=lambda rows: (
            (shown.image_indices[rows, None] == shown.image_indices)
            | (shown.levels < min_levels[rows, None])
        ),
    )
    finite = np.isfinite(similarity)
    return {
        "outline": [outlines[found.id] for found in shown.objects],
        "similar": [row[kept].tolist() for row, kept in zip(near, finite, strict=True)],
        "similarity": [_percent(row[kept]) for row, kept in zip(similarity, finite, strict=True)],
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
