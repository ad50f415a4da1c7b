"""Counts a collection and chooses what the report shows, in bounded memory.

Choices follow keys and scores, never ids or order, so equal collections give equal reports.
"""

import bisect
import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from findling.pipeline.found import UNCATEGORISED, FileStatus, FoundImage, FoundObject

MAX_IMAGES = 500
MAX_CATEGORIES = 60
MAX_EXAMPLES = 12
MAX_FILES = 200

Row = TypeVar("Row", bound=tuple[Any, ...])


@dataclass
class Category:
    id: int
    objects: int = 0
    images: int = 0
    examples: list[tuple[int, float, str, int]] = field(default_factory=list)
    """(turn, −score, key, rank in the image): no image gives two before each has given one."""


@dataclass(frozen=True)
class Survey:
    images: int
    images_with_objects: int
    objects: int
    categories: int
    """Not counting the uncategorised."""
    shown_categories: list[Category]
    """Largest first, then the uncategorised."""
    shown_keys: list[str]
    """Sorted; a uniform sample if there are too many."""


@dataclass(frozen=True)
class FileList:
    count: int
    first: list[tuple[str, str]]
    """(key, reason), sorted."""


def accepted(image: FoundImage, min_score: float) -> list[FoundObject]:
    return [found for found in image.objects if found.score >= min_score]


def survey_images(images: Iterable[FoundImage], min_score: float) -> Survey:
    categories: dict[int, Category] = {}
    sample: list[tuple[bytes, str]] = []
    count = with_objects = 0
    for image in images:
        objects = accepted(image, min_score)
        count += 1
        with_objects += bool(objects)
        lot = hashlib.blake2b(image.key.encode(errors="surrogatepass"), digest_size=8).digest()
        _keep_least(sample, (lot, image.key), MAX_IMAGES)
        turns: Counter[int] = Counter()
        for rank, found in enumerate(objects):
            category = categories.setdefault(found.category, Category(found.category))
            category.objects += 1
            turn = turns[found.category]
            turns[found.category] += 1
            category.images += turn == 0
            _keep_least(category.examples, (turn, -found.score, image.key, rank), MAX_EXAMPLES)

    total = sum(category.objects for category in categories.values())
    rest = [categories.pop(UNCATEGORISED)] if UNCATEGORISED in categories else []
    by_size = sorted(categories.values(), key=lambda category: (-category.objects, category.id))
    shown_keys = sorted(key for _, key in sample)
    return Survey(
        count, with_objects, total, len(by_size), by_size[:MAX_CATEGORIES] + rest, shown_keys
    )


def survey_files(files: Iterable[FileStatus]) -> dict[str, FileList]:
    """Return the files that are "failed", "skipped", and "ok" but with a note."""
    counts: Counter[str] = Counter()
    first: dict[str, list[tuple[str, str]]] = {"failed": [], "skipped": [], "ok": []}
    for file in files:
        if file.status != "ok" or file.reason:
            counts[file.status] += 1
            _keep_least(first[file.status], (file.key, file.reason), MAX_FILES)
    return {status: FileList(counts[status], rows) for status, rows in first.items()}


def _keep_least(rows: list[Row], row: Row, limit: int) -> None:
    bisect.insort(rows, row)
    del rows[limit:]
