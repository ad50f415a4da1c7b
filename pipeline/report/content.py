"""Builds the page's JSON data, which refers to images and objects by index in its own lists."""

import base64
import heapq
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np

from findling.pipeline.report.counts import Ids, StoreCounts, level_of
from findling.pipeline.report.embeddings import tsne_layout
from findling.pipeline.report.pictures import RenderedImage
from findling.pipeline.snapshot.file_statuses import image_statuses, unread_files
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import HASHES, REASON

MAX_FILES = 1000

Json = dict[str, Any]


def image_columns(
    snapshot: Snapshot, rendered: list[RenderedImage], groups: Ids, files: Collection[str]
) -> Json:
    ids = np.array([entry.image.id for entry in rendered], np.int64)
    return {
        "id": ids.tolist(),
        "key": [entry.image.key for entry in rendered],
        "content": [f"{each:016x}" for each in snapshot.images.at(HASHES, ids)[:, 1]],
        "width": [entry.image.width for entry in rendered],
        "height": [entry.image.height for entry in rendered],
        "note": snapshot.images.at(REASON, ids).tolist(),
        "problem": [entry.problem for entry in rendered],
        "hasZoomed": [int(f"zoomed-{each}.jpg" in files) for each in ids],
        "duplicateGroup": groups[ids].tolist(),
        "duplicateCount": np.bincount(groups)[groups[ids]].tolist(),
    }


def object_columns(
    rendered: list[RenderedImage], start: int, files: Collection[str]
) -> tuple[Json, Json]:
    """Return the objects, best first; and their outlines and embeddings, which load later."""
    pairs = ((each, at) for at, entry in enumerate(rendered) for each in entry.image.objects)
    placed = sorted(pairs, key=lambda pair: -pair[0].score)
    objects = [found for found, _ in placed]
    levels = level_of([found.score for found in objects])
    embeddings = np.array([found.embedding for found in objects] or np.zeros((0, 1)), np.float32)
    columns = {
        "id": [found.id for found in objects],
        "imageIndex": [at for _, at in placed],
        "level": levels.tolist(),
        "category": [found.category for found in objects],
        "box": np.round([found.box for found in objects], 2).tolist(),
        "place": tsne_layout(embeddings, int((levels >= start).sum())).round(4).tolist(),
        "hasCutOut": [int(f"{found.id}.webp" in files) for found in objects],
    }
    scaled = np.rint(127 * embeddings / np.abs(embeddings).max(1, keepdims=True, initial=1e-9))
    return columns, {
        "outline": [rendered[at].outlines[found.id] for found, at in placed],
        "embeddings": base64.b64encode(scaled.astype(np.int8).tobytes()).decode(),
    }


def category_rows(counts: StoreCounts) -> list[Json]:
    return [
        {"id": each, "levels": np.flatnonzero(sizes).tolist(), "counts": sizes[sizes > 0].tolist()}
        for each, sizes in counts.by_category.items()
    ]


def file_list(snapshot: Snapshot, status: str) -> Json:
    """Return how many files are "failed" or "skipped", and the first of them with their reasons."""
    read = image_statuses(snapshot.catalog, snapshot.images, status)
    files = chain(read, unread_files(snapshot.table("catalog", "unread")))
    first = heapq.nsmallest(MAX_FILES, ((f.key, f.reason) for f in files if f.status == status))
    return {"count": getattr(snapshot.record.images, status), "first": first}
