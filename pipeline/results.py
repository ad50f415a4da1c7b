"""The objects of a finished store, whichever method found them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.pipeline.file_statuses import image_statuses, unread_files
from findling.pipeline.found import FileStatus, FoundImage, FoundObject, object_id
from findling.pipeline.snapshot import Snapshot
from findling.storage_schemas import arrays
from findling.storage_schemas.arrays import Status
from findling.storage_schemas.encodings import unit_length, unpack_masks
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.locations import Location
from findling.storage_schemas.spec import offsets
from findling.storage_schemas.tables import spans


def open(store: Location) -> "Results":
    """Return the results in a finished store."""
    snapshot = Snapshot.of(store)
    for stage in snapshot.record.stages:
        if stage.name not in snapshot.recipe.sequel_names:
            snapshot.manifest(stage.name)
    return Results(snapshot)


@dataclass(frozen=True)
class Results:
    """Reads a block at a time, so memory does not grow with the collection."""

    snapshot: Snapshot

    def __repr__(self) -> str:
        objects = self.snapshot.table("objects").rows(arrays.BOX)
        images = self.snapshot.record.images.ok
        return f"<{objects} candidate objects in {images} images, at {self.snapshot.store.url}>"

    @property
    def label_score(self) -> float:
        """The least score of the objects that are exported and shown by default."""
        return self.snapshot.record.label_score

    def threshold(self, min_score: float | None) -> float:
        """Return a least score that was asked for, once checked; by default `label_score`."""
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"--min-score cannot be {min_score}.", "Scores lie between 0 and 1.")
        return self.label_score if min_score is None else min_score

    def images(self) -> Iterator[FoundImage]:
        """Yield every image that was read, by id, with all its candidates."""
        for index in range(len(self.snapshot.table("objects"))):
            yield from images_in_unit(self.snapshot, index)

    def files(self) -> Iterator[FileStatus]:
        """Yield the status of every listed file."""
        yield from image_statuses(self.snapshot.catalog, self.snapshot.images)
        yield from unread_files(self.snapshot.table("catalog", "unread"))

    def duplicate_groups(self) -> NDArray[np.int64]:
        """Return, by image id, the lowest id among its near-duplicates and itself."""
        from findling.stages.duplicates.grouping import duplicate_groups

        return duplicate_groups(self.snapshot.images)

    def picture(self, image: FoundImage, at_least: int | None = None) -> Image.Image:
        """Return the upright image; with `at_least`, perhaps reduced to that shorter side."""
        return self.snapshot.picture(image.id, image.key, at_least)


def images_in_unit(snapshot: Snapshot, index: int) -> Iterator[FoundImage]:
    objects = snapshot.table("objects")
    ids = spans(objects.rows(arrays.OBJECT_COUNT), objects.span)[index]
    unit = objects[index]
    counts = unit.read(arrays.OBJECT_COUNT).tolist()
    found = [
        FoundObject(number, tuple(box), score, category, embedding, mask)
        for number, box, score, category, embedding, mask in (
            zip(
                [
                    object_id(image, rank)
                    for image, count in zip(ids, counts, strict=True)
                    for rank in range(count)
                ],
                unit.read(arrays.BOX).tolist(),
                unit.read(arrays.SCORE).tolist(),
                snapshot.table("categories")[index].read(arrays.CATEGORY).tolist(),
                unit_length(unit.read(arrays.EMBEDDING)),
                unpack_masks(unit.read(arrays.MASK_SHAPE), unit.read(arrays.MASK_BITS)),
                strict=True,
            )
        )
    ]
    bounds = offsets(np.array(counts))
    keys = snapshot.catalog.per_image(arrays.KEY, ids)
    statuses = snapshot.images.per_image(arrays.STATUS, ids)
    for row, (width, height, _) in enumerate(snapshot.images.per_image(arrays.GEOMETRY, ids)):
        if statuses[row] == Status.OK:
            own = tuple(found[bounds[row] : bounds[row + 1]])
            yield FoundImage(ids[row], str(keys[row]), int(width), int(height), own)
