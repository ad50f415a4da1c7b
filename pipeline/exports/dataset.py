"""What one export holds: its images with their labels, its numbered classes, and its split.

A trained model depends on the class numbers. So they follow from the category ids and the names
file, never from which categories have objects now, and a replaced export's names keep theirs.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.exports.labels import Label, Shape, labels_of
from findling.pipeline.progress import LOG_SECONDS, duration, log
from findling.pipeline.results.results import Results
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage
from findling.stages.ingest.catalog import clips
from findling.storage_schemas.schemas import common as arrays

VAL_FRACTION = 0.2
SPLIT_TOLERANCE = 0.25
"""Warn if the smaller side of a split misses its expected size by more than this fraction."""


@dataclass
class Dataset:
    results: Results
    min_score: float
    shapes: Shape
    val_fraction: float = VAL_FRACTION
    image_url: str | None = None
    """Where Label Studio will find the exported images."""
    keep_metadata: bool = False
    written: int = field(default=0, init=False)
    """The number of labels yielded so far."""

    def __iter__(self) -> Iterator[tuple[FoundImage, Sequence[Label]]]:
        """Yield every image that was read, by id, also if it has no labels."""
        total = self.results.snapshot.record.images.ok
        started = logged = time.monotonic()
        for done, image in enumerate(self.results.images(self.min_score), start=1):
            labels = labels_of(image, self.results.names)
            self.written += len(labels)
            yield image, labels
            if (now := time.monotonic()) - logged > LOG_SECONDS:
                left = duration((total - done) * (now - started) / done)
                log.info("export: %d of %d images, about %s left", done, total, left)
                logged = now

    @cached_property
    def classes(self) -> dict[int, str]:
        """The name of each merged category that has a label, by rising id. Never empty."""
        snapshot, names, kept = self.results.snapshot, self.results.names, set[int]()
        for index in range(len(snapshot.table("objects"))):
            kept.update(select(snapshot, index, names, self.min_score).categories.tolist())
        return {each: names.name(each) for each in sorted(kept or {UNCATEGORISED})}

    def validation(self) -> NDArray[np.bool_]:
        """Return, by image id, whether the image is held out of training."""
        from findling.stages.duplicates.grouping import duplicate_groups

        images = self.results.snapshot.images
        read = images.read(arrays.STATUS) == arrays.Status.OK
        key_hashes = images.read(arrays.HASHES)[:, 0]
        groups = duplicate_groups(images, joined=clips(self.results.snapshot.catalog))
        held = held_out(key_hashes[groups], read, self.val_fraction)
        _warn_if_uneven(int(held.sum()), groups[read], self.val_fraction)
        return held


def _warn_if_uneven(held: int, groups: NDArray[np.int64], fraction: float) -> None:
    total = len(groups)
    allowed = max(1, SPLIT_TOLERANCE * min(fraction, 1 - fraction) * total)
    if abs(held - fraction * total) <= allowed:
        return
    if (largest := int(np.bincount(groups).max())) > allowed:
        cause = f"Near-duplicates and clips stay whole; their largest group has {largest} images"
        remedy = "See `findling duplicates`, or try another --val-fraction"
    else:
        cause = "Each image's side is drawn from its key, so that it stays as the collection grows"
        remedy = "With so few, chance shows: try another --val-fraction"
    share = f"{held} of {total} images are held out, {held / total:.0%} and not {fraction:.0%}"
    log.warning("%s. %s. %s.", share, cause, remedy)


def held_out(
    hashes: NDArray[np.uint64], read: NDArray[np.bool_], fraction: float
) -> NDArray[np.bool_]:
    """Return a validation flag for each image, from a hash that near-duplicates share.

    An image's side does not depend on other images, unless a side would be empty. Then the group
    nearest to the threshold moves over.
    """
    draws = hashes / 2.0**64
    present = draws[read]
    if not fraction or not present.size or present.min() == present.max():
        return np.zeros_like(read)
    return np.asarray(read & (draws <= max(fraction, present.min())) & (draws < present.max()))


def class_list(dataset: Dataset, earlier: Iterable[str]) -> dict[str, int]:
    """Number the names from 0 without gaps. Every id that is not dropped counts, even if unused."""
    names, next_id = dataset.results.names, dataset.results.snapshot.next_category_id
    last = max([*dataset.classes, *(each for each in names.names if each < next_id)])
    every = sorted(names.names) if names.is_taught else range(UNCATEGORISED, last + 1)
    ids = (each for each in every if each not in names.drop)
    fresh = dict(zip(dict.fromkeys(map(names.name, ids)) or dataset.classes.values(), count()))
    numbers = _inherited(dict(zip(earlier, count())), names)
    for name in fresh:
        numbers.setdefault(name, len(numbers))
    return _in_order(numbers, fresh)


def class_ids(dataset: Dataset, earlier: Mapping[str, int]) -> dict[str, int]:
    """Number the names for a format that allows gaps: uncategorised is 1, category c is c + 2."""
    fresh = {name: category - UNCATEGORISED + 1 for category, name in dataset.classes.items()}
    numbers = _inherited(earlier, dataset.results.names)
    taken = set(numbers.values())
    spare = count(max([*taken, *fresh.values()]) + 1)
    for name, number in fresh.items():
        if name not in numbers:
            numbers[name] = next(spare) if number in taken else number
    return _in_order(numbers, fresh)


def _inherited(earlier: Mapping[str, int], names: Names) -> dict[str, int]:
    """Return the earlier numbers. A newly named category takes the number of its default name."""
    numbers, given = dict(earlier), set(names.names.values())
    for category in sorted(names.names.keys() - names.drop):
        name, default = names.name(category), Names().name(category)
        if name not in numbers and default in numbers and default not in given:
            numbers[name] = numbers.pop(default)
    return numbers


def _in_order(numbers: Mapping[str, int], fresh: Mapping[str, int]) -> dict[str, int]:
    if any(numbers[name] != number for name, number in fresh.items()):
        log.warning(
            "The classes keep their numbers from the export that this one replaces. "
            "An export to a new place would number them differently."
        )
    return dict(sorted(numbers.items(), key=lambda each: each[1]))
