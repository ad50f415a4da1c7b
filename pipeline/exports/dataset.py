"""What one export holds: its images with their labels, its classes, and its split."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.exports.labels import Label, Shape, labels_of
from findling.pipeline.progress import LOG_SECONDS, duration, log
from findling.pipeline.results.results import Results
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
        self.written = 0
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
