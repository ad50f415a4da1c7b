"""The objects of a finished store, whichever method found them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from findling.pipeline.options import SearchOptions, takes_options
from findling.pipeline.search.nearest import Boxes, Images, Match, labelled, nearest, query_for
from findling.pipeline.snapshot.corrections import corrected
from findling.pipeline.snapshot.drawing import cut_out
from findling.pipeline.snapshot.file_statuses import image_statuses, unread_files
from findling.pipeline.snapshot.names import Names, names_for
from findling.pipeline.snapshot.object_table import embeddings_of, images_in, no_such_object
from findling.pipeline.snapshot.objects import FileStatus, FoundImage, FoundObject, image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.tables import spans

if TYPE_CHECKING:
    from pandas import DataFrame


def open(store: Location, *, names: Location | None = None) -> "Results":
    """Return the results in a finished store; a names file renames, merges and drops categories."""
    snapshot = Snapshot.of(store)
    snapshot.pin_results()
    return Results(*corrected(snapshot, names_for(snapshot, names)))


@takes_options
def search(
    store: Location,
    image: Images,
    *,
    box: Boxes = None,
    names: Location | None = None,
    **options: Unpack[SearchOptions],
) -> list[Match]:
    """Return the objects most like an image's best one, or like what is in `box`; best first.

    `image` is a key in the store, or any file or URL, and `box` is x0, y0, x1, y1 in its upright
    pixels. For several examples give a list of images, of boxes, or of both. `count` is 20 by
    default, and unlimited with `min_similarity`.
    """
    return open(store, names=names).search(image, box=box, **options)


def duplicates(store: Location) -> list[list[str]]:
    """Return the keys of each group of near-duplicate images, the most pixels first in each."""
    return open(store).duplicates()


@dataclass(frozen=True)
class Results:
    """The objects and categories of a store, read lazily, one unit at a time.

    A `min_score` of None means `label_score`, and 0 gives every candidate.
    """

    snapshot: Snapshot
    names: Names = field(default_factory=Names)
    _last: list[FoundImage] = field(default_factory=list, init=False, compare=False)
    """The image of the object last asked for, so that a loop over its objects reads it once."""

    def __repr__(self) -> str:
        objects = self.snapshot.table("objects").rows(arrays.BOX)
        images = self.snapshot.record.images.ok
        return f"<{objects} candidate objects in {images} images, at {self.snapshot.store.url}>"

    def _repr_html_(self) -> str:
        from findling.pipeline.results.notebook import summary

        return summary(self.snapshot, self.categories(), self.cut_out)

    @property
    def label_score(self) -> float:
        """The lowest score of the objects that are exported and shown by default."""
        return self.snapshot.record.label_score

    def threshold(self, min_score: float | None) -> float:
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"--min-score cannot be {min_score}.", "Scores lie between 0 and 1.")
        return self.label_score if min_score is None else min_score

    def objects(self, min_score: float | None = None) -> "DataFrame":
        """Return a row per object, indexed by its id: by image, and within one, best first."""
        from findling.pipeline.results.frames import object_frame

        return object_frame(self.images(self.threshold(min_score)), self.names)

    def categories(self, min_score: float | None = None) -> "DataFrame":
        """Return a row per category, indexed by its id, the largest first."""
        from findling.pipeline.results.frames import category_frame

        return category_frame(self.snapshot, self.names, self.threshold(min_score))

    def embeddings(self, ids: Iterable[int] | None = None) -> NDArray[np.float32]:
        """Return a unit vector for each object id; by default, for each row of `objects()`."""
        if ids is None:
            ids = (found.id for image in self.images(self.label_score) for found in image.objects)
        return embeddings_of(self.snapshot, np.fromiter(ids, np.int64))

    def mask(self, object_id: int) -> NDArray[np.bool_]:
        """Return a (height, width) mask of the upright image. Without a mask, the box is filled."""
        image, found = self._object(object_id)
        return found.mask(image.width, image.height)

    def cut_out(self, object_id: int, side: int = 256) -> Image.Image:
        """Return the object as RGBA, its longer side `side`, with what surrounds it faded."""
        image, found = self._object(object_id)
        x0, y0, x1, y1 = found.box
        needed_side = side * min(image.width, image.height) / max(x1 - x0, y1 - y0)
        picture = self.snapshot.picture(image.id, int(needed_side) + 1)
        return cut_out(picture, image, found, side)

    def draw(self, key: Location, min_score: float | None = None, side: int = 1024) -> Image.Image:
        """Return an image with its objects' masks, boxes and names, at most `side` pixels long."""
        from findling.pipeline.results.notebook import captioned

        image, threshold = self.image(key), self.threshold(min_score)
        shown = [found for found in image.objects if found.score >= threshold]
        picture = self.snapshot.picture(image.id, side)
        return captioned(picture, image, shown, self.names, side)

    def image(self, key: Location) -> FoundImage:
        """Return one image, with all its candidates."""
        return self.names.apply(next(images_in(self.snapshot, [self.snapshot.image_id(key)])))

    def label(self, image: Location | Image.Image, min_score: float | None = None) -> FoundImage:
        """Find the objects of any file or picture, in this process, with the store's models."""
        threshold, found = self.threshold(min_score), labelled(self.snapshot, image)
        kept = tuple(each for each in found.objects if each.score >= threshold)
        return self.names.apply(replace(found, objects=kept))

    def images(self, min_score: float = 0) -> Iterator[FoundImage]:
        """Yield every image that was read, by id; by default with all its candidates."""
        objects = self.snapshot.table("objects")
        for ids in spans(objects.rows(arrays.OBJECT_COUNT), objects.span):
            images = images_in(self.snapshot, ids, min_score)
            yield from images if self.names == Names() else map(self.names.apply, images)

    def files(self) -> Iterator[FileStatus]:
        """Yield the status of every listed file."""
        yield from image_statuses(self.snapshot.catalog, self.snapshot.images)
        yield from unread_files(self.snapshot.table("catalog", "unread"))

    @takes_options
    def search(
        self, image: Images, *, box: Boxes = None, **options: Unpack[SearchOptions]
    ) -> list[Match]:
        """Return the objects most like some examples, as `findling.search` does."""
        threshold = self.threshold(options["min_score"])
        count, floor = options["count"], options["min_similarity"]
        if count is not None and count < 1:
            raise UsageError(f"--count cannot be {count}.", "Give 1 or more.")
        if floor is None:
            count, floor = count or 20, -1
        if not -1 <= floor <= 1:
            raise UsageError(f"--min-similarity cannot be {floor}.", "Give a cosine, such as 0.6.")
        query = query_for(self.snapshot, image, box)
        return nearest(self.snapshot, query, self.names, threshold, count, floor)

    def duplicate_groups(self) -> NDArray[np.int64]:
        """Return, by image id, the lowest id among its near-duplicates and itself."""
        from findling.stages.duplicates.grouping import duplicate_groups

        with threadpool_limits(1):  # its matrices are small, so more threads would only spin
            return duplicate_groups(self.snapshot.images)

    def duplicates(self) -> list[list[str]]:
        """Return the keys of each group of near-duplicates, the most pixels first in each.

        Larger groups come first, and ties go by key.
        """
        groups = self.duplicate_groups()
        ids = np.flatnonzero(np.bincount(groups)[groups] > 1)
        keys = self.snapshot.catalog.at(arrays.KEY, ids).tolist()
        pixels = self.snapshot.images.at(arrays.GEOMETRY, ids)[:, :2].prod(axis=1)
        members: dict[int, list[str]] = {}
        for _, key, group in sorted(zip(-pixels, keys, groups[ids].tolist(), strict=True)):
            members.setdefault(group, []).append(key)
        return sorted(members.values(), key=lambda group: (-len(group), group))

    def _object(self, object_id: int) -> tuple[FoundImage, FoundObject]:
        image_id, _ = image_and_rank(int(object_id))
        if object_id >= 0 and image_id < self.snapshot.catalog.rows(arrays.KEY):
            known = [image for image in self._last if image.id == image_id]
            for image in known or images_in(self.snapshot, [image_id]):
                self._last[:] = [image]
                for found in image.objects:
                    if found.id == object_id:
                        return image, found
        raise no_such_object(object_id)
