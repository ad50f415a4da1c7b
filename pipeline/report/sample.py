"""Chooses the images and objects that the gallery has pictures of, and reads them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.found import FoundImage, FoundObject, image_and_rank, object_id
from findling.pipeline.report.census import LEVELS, Census, object_rows
from findling.pipeline.report.rarity import Rare
from findling.pipeline.snapshot import Snapshot
from findling.storage_schemas import arrays
from findling.storage_schemas.encodings import unit_length, unpack_masks
from findling.storage_schemas.spec import offsets

OBJECTS_PER_IMAGE = 5
"""The gallery holds about this many objects for each image that it may hold."""
DUPLICATES_PER_GROUP = 8
ALWAYS_AFFORDED = 1000
"""So many objects are cheap to draw, however few of them are accepted."""


@dataclass(frozen=True)
class Sample:
    images: list[int]
    """Ids, ascending."""
    floor: int
    """All their objects at or above this level are shown."""


def choose_sample(
    snapshot: Snapshot,
    census: Census,
    rare: Rare,
    groups: NDArray[np.int64],
    start: int,
    max_images: int,
) -> Sample:
    most_objects = max_images * OBJECTS_PER_IMAGE
    if census.is_read.sum() <= max_images and census.accepted.sum() <= most_objects:
        images = np.flatnonzero(census.is_read).tolist()
    else:
        images = _share_out(snapshot, census, rare, groups, max_images)
    at_level = np.zeros(LEVELS, np.int64)
    for index in _units_of(snapshot, images):
        rows = object_rows(snapshot, index)
        at_level += np.bincount(rows["level"][np.isin(rows["image"], images)], minlength=LEVELS)
    at_least = at_level[::-1].cumsum()[::-1]
    # Candidates below the starting score outnumber the rest, and are seldom looked at.
    afforded = min(most_objects, max(ALWAYS_AFFORDED, 2 * at_least[start]))
    return Sample(images, min(start, int((at_least > afforded).sum())))


def _share_out(
    snapshot: Snapshot, census: Census, rare: Rare, groups: NDArray[np.int64], max_images: int
) -> list[int]:
    """Give each view its share of the images; a crowded image counts as several."""
    ids = np.flatnonzero(census.is_read)
    ids = ids[np.isin(ids // snapshot.table("objects").span, census.sampled_units)]
    shares: list[tuple[float, Iterable[int]]] = [
        (0.4, census.examples),
        (0.1, (image_and_rank(each)[0] for each in rare.likeness)),
        (0.1, _duplicates(groups)),
        (1.0, np.random.default_rng(0).permutation(ids).tolist()),
    ]
    chosen: set[int] = set()
    spent = 0.0
    for share, wanted in shares:
        limit = min(max_images, spent + share * max_images)
        for image in wanted:
            if spent >= limit:
                break
            if image not in chosen:
                chosen.add(image)
                spent += max(1, int(census.accepted[image]) / OBJECTS_PER_IMAGE)
    return sorted(chosen)


def _duplicates(groups: NDArray[np.int64]) -> Iterator[int]:
    """Yield the first members of each group, largest group first."""
    sizes = np.bincount(groups)
    firsts = np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]
    members = (np.flatnonzero(groups == first)[:DUPLICATES_PER_GROUP].tolist() for first in firsts)
    return chain.from_iterable(members)


def _units_of(snapshot: Snapshot, images: list[int]) -> list[int]:
    span = snapshot.table("objects").span
    return sorted({image // span for image in images})


def read_sample(snapshot: Snapshot, sample: Sample) -> Iterator[tuple[FoundImage, str]]:
    """Yield each image, with its objects from the floor up, and the note on how it was read."""
    objects = snapshot.table("objects")
    for index in _units_of(snapshot, sample.images):
        unit, rows = objects[index], object_rows(snapshot, index)
        boxes, embeddings = unit.read(arrays.BOX), unit.read(arrays.EMBEDDING)
        shapes, bits = unit.read(arrays.MASK_SHAPE), unit.read(arrays.MASK_BITS)
        first_bytes = offsets(unit.read(arrays.MASK_BYTE_COUNT))
        ids = [image for image in sample.images if image // objects.span == index]
        for image, key, width, height, note in _describe(snapshot, ids):
            own = np.flatnonzero((rows["image"] == image) & (rows["level"] >= sample.floor))
            masks = unpack_masks(shapes[own], bits[first_bytes[image % objects.span] :])
            found = (
                FoundObject(
                    object_id(image, rank),
                    tuple(boxes[row].tolist()),
                    float(rows["score"][row]),
                    int(rows["category"][row]),
                    unit_length(embeddings[row]),
                    masks[rank],
                )
                for rank, row in enumerate(own)
            )
            yield FoundImage(image, key, width, height, tuple(found)), note


def _describe(snapshot: Snapshot, ids: list[int]) -> Iterator[tuple[int, str, int, int, str]]:
    """Yield id, key, width, height and note, reading only the blocks that hold `ids`."""
    for block in sorted({image // arrays.BLOCK_IMAGES for image in ids}):
        own = [image for image in ids if image // arrays.BLOCK_IMAGES == block]
        keys = snapshot.catalog.per_image(arrays.KEY, range(own[0], own[-1] + 1))
        sizes, notes = map(snapshot.images[block].read, (arrays.GEOMETRY, arrays.REASON))
        for image in own:
            row = image % arrays.BLOCK_IMAGES
            width, height, _ = sizes[row].tolist()
            yield image, str(keys[image - own[0]]), width, height, str(notes[row])
