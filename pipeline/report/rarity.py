"""Finds rare objects by kNN outlier score: those least similar to anything in other images."""

from dataclasses import dataclass

import numpy as np

from findling.pipeline.report.counts import Ids, StoreCounts, object_rows
from findling.pipeline.report.embeddings import nearest
from findling.pipeline.snapshot.objects import object_id
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import EMBEDDING
from findling.storage_schemas.schemas.encodings import l2_normalise

MAX_RARE = 120
MAX_SEARCHED = 20_000
MAX_COMPARED = 5_000
NEIGHBOURS = 3
RARE_BELOW = 0.85
"""A rare object's mean similarity is at most this fraction of the median."""


@dataclass(frozen=True)
class RareObjects:
    mean_similarity: dict[int, float]
    """By object id, rarest first: mean cosine similarity to its nearest neighbours."""
    searched: int
    """How many objects they were chosen from."""


def find_rare(snapshot: Snapshot, counts: StoreCounts, groups: Ids, start: int) -> RareObjects:
    """Return at most a fifth of the accepted objects. Neighbours in near-duplicates are ignored."""
    objects, random = snapshot.table("objects"), np.random.default_rng(0)
    units = counts.sampled_units
    available = sum(int(counts.accepted[i * objects.span :][: objects.span].sum()) for i in units)
    parts = []
    for index in units:
        rows = object_rows(snapshot, index)
        is_sampled = random.random(len(rows)) * available < MAX_SEARCHED
        chosen = np.flatnonzero((rows["level"] >= start) & is_sampled)
        if len(chosen):
            ranks = chosen - np.searchsorted(rows["image"], rows["image"][chosen])
            parts.append((rows["image"][chosen], ranks, objects[index].read(EMBEDDING, chosen)))
    if not parts:
        return RareObjects({}, 0)
    images, ranks, stored = map(np.concatenate, zip(*parts, strict=True))
    embeddings, own_groups = l2_normalise(stored), groups[images]
    compared = random.permutation(len(images))[:MAX_COMPARED]
    _, similarity = nearest(
        embeddings,
        embeddings[compared],
        NEIGHBOURS,
        exclude=lambda rows: own_groups[rows, None] == own_groups[compared],
    )
    means = np.ma.masked_invalid(similarity).mean(axis=1).filled(0)
    rarest = np.argsort(means, kind="stable")[: min(MAX_RARE, -(-len(images) // 5))]
    rarest = rarest[means[rarest] <= RARE_BELOW * np.median(means)]
    by_id = {object_id(int(images[row]), int(ranks[row])): float(means[row]) for row in rarest}
    return RareObjects(by_id, len(images))
