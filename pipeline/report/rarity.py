"""Rare objects: those least like anything in the other images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.report.counts import Census, object_rows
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
"""As a share of the median likeness."""


@dataclass(frozen=True)
class Rare:
    likeness: dict[int, float]
    """By object id, rarest first: mean cosine similarity to its nearest few."""
    searched: int
    """How many objects they were chosen from."""


def find_rare(snapshot: Snapshot, census: Census, groups: NDArray[np.int64], start: int) -> Rare:
    """Return at most a fifth of the accepted objects. A near-duplicate is no second sighting."""
    objects, random = snapshot.table("objects"), np.random.default_rng(0)
    units = census.sampled_units
    available = sum(int(census.accepted[i * objects.span :][: objects.span].sum()) for i in units)
    parts = []
    for index in units:
        rows = object_rows(snapshot, index)
        is_drawn = random.random(len(rows)) * available < MAX_SEARCHED
        chosen = np.flatnonzero((rows["level"] >= start) & is_drawn)
        if len(chosen):
            ranks = chosen - np.searchsorted(rows["image"], rows["image"][chosen])
            parts.append((rows["image"][chosen], ranks, objects[index].read(EMBEDDING, chosen)))
    if not parts:
        return Rare({}, 0)
    images, ranks, stored = map(np.concatenate, zip(*parts, strict=True))
    embeddings, sightings = l2_normalise(stored), groups[images]
    compared = random.permutation(len(images))[:MAX_COMPARED]
    _, similarity = nearest(
        embeddings,
        embeddings[compared],
        NEIGHBOURS,
        barred=lambda rows: sightings[rows, None] == sightings[compared],
    )
    likeness = np.ma.masked_invalid(similarity).mean(axis=1).filled(0)
    rarest = np.argsort(likeness, kind="stable")[: min(MAX_RARE, -(-len(images) // 5))]
    rarest = rarest[likeness[rarest] <= RARE_BELOW * np.median(likeness)]
    by_id = {object_id(int(images[row]), int(ranks[row])): float(likeness[row]) for row in rarest}
    return Rare(by_id, len(images))
