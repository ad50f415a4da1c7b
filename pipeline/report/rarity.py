"""Finds rare objects by kNN outlier score: those least similar to anything in other images."""

import numpy as np

from findling.pipeline.report.counts import Ids, StoreCounts, object_rows
from findling.pipeline.report.embeddings import nearest
from findling.pipeline.snapshot.object_table import embeddings_of
from findling.pipeline.snapshot.snapshot import Snapshot

MAX_RARE = 120
MAX_SEARCHED = 20_000
MAX_COMPARED = 5_000
NEIGHBOURS = 3
RARE_BELOW = 0.85
"""A rare object's mean similarity is at most this fraction of the median."""


def find_rare(
    snapshot: Snapshot, counts: StoreCounts, groups: Ids, start: int
) -> tuple[dict[int, float], int]:
    """Return mean similarities to the nearest neighbours by object id, and how many were searched.

    At most a fifth of the accepted objects are rare. Neighbours in near-duplicates are ignored.
    """
    span, random = snapshot.table("objects").span, np.random.default_rng(0)
    available = sum(int(counts.accepted[i * span :][:span].sum()) for i in counts.sampled_units)
    rows = np.concatenate(
        [
            each[(each["level"] >= start) & (random.random(len(each)) * available < MAX_SEARCHED)]
            for each in (object_rows(snapshot, index) for index in counts.sampled_units)
        ]
    )
    if not len(rows):
        return {}, 0
    embeddings, own_groups = embeddings_of(snapshot, rows["id"]), groups[rows["image"]]
    compared = random.permutation(len(rows))[:MAX_COMPARED]
    _, similarity = nearest(
        embeddings, embeddings[compared], NEIGHBOURS, own_groups, own_groups[compared]
    )
    means = np.ma.masked_invalid(similarity).mean(axis=1).filled(0)
    rarest = np.argsort(means, kind="stable")[: min(MAX_RARE, -(-len(rows) // 5))]
    rarest = rarest[means[rarest] <= RARE_BELOW * np.median(means)]
    return dict(zip(rows["id"][rarest].tolist(), means[rarest].tolist(), strict=True)), len(rows)
