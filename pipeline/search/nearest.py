"""Embeds examples, each an image and optionally a box, and finds their exact nearest objects."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from findling.pipeline.method import Box
from findling.pipeline.progress import log
from findling.pipeline.registry import load_method
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import as_found_objects, images_in, select
from findling.pipeline.snapshot.objects import FoundImage, image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import areas, pairwise_intersection, pairwise_iou
from findling.stages.decoding.images import decode
from findling.storage_schemas.errors import FindlingError, StorageError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.files import explained, filesystem
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.schemas.common import BOX, EMBEDDING, FILE_BYTES, HASHES, KEY
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Doubles, Floats
from findling.storage_schemas.units import Unit

MIN_QUERY_IOU = 0.7
"""From this IoU, a box uses a discovered object's embedding, which leaves the background out."""

Images = Location | Sequence[Location]
Boxes = Sequence[float] | Sequence[Sequence[float] | None] | None

_NO_OBJECT_REMEDY = "Say what to search for with --box."
_BOX_REMEDY = "Give x0,y0,x1,y1: the left, top, right and bottom edges, in pixels."

MAX_OVERLAP = 0.5
"""A box is suppressed if it shares more than this of the smaller area with a better match."""
_ROWS_AT_ONCE = 2048
"""A unit can hold 100,000 candidates, and a bucket's units are compared several at a time."""


@dataclass(frozen=True)
class Query:
    embeddings: Floats
    """(views, channels), of unit length. An object's similarity is that to the closest view."""
    image_ids: tuple[int, ...] = ()
    """The store's images that the examples are in."""


def query_for(snapshot: Snapshot, image: Images, box: Boxes) -> Query:
    """Join the examples: each image with its own box, or one image with each box."""
    images = [image] if isinstance(image, str | os.PathLike) else list(image)
    boxes: list[Any] = [None] * len(images) if box is None else list(box)
    if any(np.isscalar(edge) for edge in boxes):
        boxes = [box]
    images *= len(boxes) if len(images) == 1 else 1
    if not images or len(images) != len(boxes):
        raise UsageError(
            f"There are {len(images)} image(s) and {len(boxes)} box(es) to search with.",
            "Give one image with any number of boxes, or a box for each image, or no box.",
        )
    parts = [_example(snapshot, *each) for each in zip(images, boxes, strict=True)]
    ids = tuple(each for part in parts for each in part.image_ids)
    return Query(np.concatenate([part.embeddings for part in parts]), ids)


def _example(snapshot: Snapshot, image: Location, box: Sequence[float] | None) -> Query:
    name = os.fspath(image)
    # A Path loses its "./", so it means a file wherever there is one.
    is_file = not isinstance(image, str) and os.path.isfile(os.path.expanduser(name))
    if not is_file and snapshot.find(name) is not None:
        if os.path.isfile(name) and os.path.abspath(name) != f"{snapshot.record.base}/{name}":
            log.warning("%s is taken as the store's image; write ./%s for the file.", name, name)
        return _query_from_store(snapshot, snapshot.image_id(name), box, None)
    data = _read(snapshot, name)
    image_id = _find_by_content(snapshot, data)
    if image_id is not None:
        return _query_from_store(snapshot, image_id, box, data)
    picture = _decode(snapshot, data, name)
    return Query(_embed(snapshot, picture, _clipped(box, *picture.size), name))


def labelled(snapshot: Snapshot, image: Location | Image.Image) -> FoundImage:
    """Return the objects of a file or a picture, which need not be in the store."""
    if isinstance(image, Image.Image):  # so that it is turned and converted as a file would be
        name, file = "the picture", io.BytesIO()
        ImageOps.exif_transpose(image).save(file, "TIFF")
        data = file.getvalue()
    else:
        data = _read(snapshot, name := os.fspath(image))
    picture, method = _decode(snapshot, data, name), snapshot.record.method
    if not (detect := load_method(method).detect):
        raise UsageError(f"--method {method} has no model for a new picture.", "Use the default.")
    found = detect(snapshot, picture, hash64(data))
    return FoundImage(-1, name, *picture.size, as_found_objects(0, found))


def _query_from_store(
    snapshot: Snapshot, image_id: int, wanted: Sequence[float] | None, data: bytes | None
) -> Query:
    """Use a stored embedding. The image is read only if the box matches no object that has one."""
    image = next(images_in(snapshot, [image_id]))
    if wanted is None and not image.objects:
        raise UsageError(f"No object was found in {image.key}.", _NO_OBJECT_REMEDY)
    box = _clipped(wanted, image.width, image.height) or image.objects[0].box
    embedded = [found for found in image.objects if found.embedding.any()]  # a drawn box is not
    boxes = np.array([box, *(found.box for found in embedded)])
    iou = pairwise_iou(boxes[:1], boxes[1:])[0]
    if iou.max(initial=0) >= MIN_QUERY_IOU:
        return Query(embedded[iou.argmax()].embedding[None], (image_id,))
    picture = _decode(snapshot, data, image.key) if data else snapshot.picture(image_id)
    return Query(_embed(snapshot, picture, box, image.key), (image_id,))


def _embed(snapshot: Snapshot, picture: Image.Image, box: Box | None, name: str) -> Floats:
    if not (embed := load_method(snapshot.record.method).embed):
        raise UsageError(
            f"--method {snapshot.record.method} can search only for the objects that it found.",
            "Give an image of the store, and no --box or the box of one of its objects.",
        )
    embeddings = l2_normalise(embed(snapshot, picture, box))
    if embeddings.any():
        return embeddings
    if box is None:
        raise UsageError(f"No object was found in {name}.", _NO_OBJECT_REMEDY)
    raise UsageError(
        f"That part of {name} is blank.", "Give an image and a box that show something."
    )


def _clipped(box: Sequence[float] | None, width: int, height: int) -> Box | None:
    """Validate the box, and clip it to the image."""
    if box is None:
        return None
    try:
        x0, y0, x1, y1 = map(float, box)
    except (TypeError, ValueError):
        raise UsageError(f"The box {box!r} is not four numbers.", _BOX_REMEDY) from None
    shown = f"{x0:g},{y0:g},{x1:g},{y1:g}"
    if not (x1 - x0 > 1 and y1 - y0 > 1):  # also catches fractions of the image, and NaN
        raise UsageError(f"The box {shown} is empty, or just one pixel across.", _BOX_REMEDY)
    x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
    if min(x1 - x0, y1 - y0) < 1:
        raise UsageError(f"The box {shown} is outside the {width} × {height} image.", _BOX_REMEDY)
    return x0, y0, x1, y1


def _read(snapshot: Snapshot, name: str) -> bytes:
    address = absolute(name, "The image")
    opened, path = filesystem(address, patient=False)
    max_bytes = int(snapshot.record.settings["catalog"]["max_megabytes"] * 1e6)
    try:
        with explained("read", address):
            size = opened.size(path)
            if size is not None and size > max_bytes:
                raise UsageError(
                    f"{name} has {size / 1e6:.4g} MB, over the store's catalog.max_megabytes.",
                    "Give a smaller copy.",
                )
            return bytes(opened.cat_file(path))
    except FileNotFoundError:
        raise snapshot.not_listed(name, "file or image") from None
    except StorageError as error:
        raise error.at_start() from None


def _decode(snapshot: Snapshot, data: bytes, name: str) -> Image.Image:
    try:
        return decode(data, max_pixels=snapshot.record.settings["catalog"]["max_pixels"]).image
    except FindlingError as error:
        raise UsageError(f"Cannot use {name}: {error.cause}.", "Give another.") from None


def _find_by_content(snapshot: Snapshot, data: bytes) -> int | None:
    """Return the first image that was read from these very bytes."""
    same_size = np.flatnonzero(snapshot.catalog.read(FILE_BYTES) == len(data))
    same = same_size[snapshot.images.at(HASHES, same_size)[:, 1] == hash64(data)]
    return int(same[0]) if len(same) else None


@dataclass(frozen=True)
class Match:
    key: str
    box: Box
    similarity: float
    """The cosine of its embedding and the closest example's."""
    id: int
    score: float
    category: int
    name: str


def nearest(
    snapshot: Snapshot,
    query: Query,
    names: Names,
    min_score: float,
    count: int | None,
    floor: float,
) -> list[Match]:
    """Return the best `count`, or all, of those whose similarity is at least `floor`.

    Ties go to the examples' own images, and then to stored order.
    """

    def compare(unit: Unit) -> Doubles:
        stored = unit.view(EMBEDDING)
        cosines = np.empty(len(stored))
        for first in range(0, len(stored), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            cosines[rows] = (l2_normalise(stored[rows]) @ query.embeddings.T).max(axis=1)
        return np.asarray(cosines.round(4))

    def sort_key(found: Match) -> tuple[float, bool, int, int]:
        image, rank = image_and_rank(found.id)
        return -found.similarity, image not in query.image_ids, image, rank

    def in_unit(index: int, similarities: Doubles) -> Iterator[Match]:
        """Yield matches, best first, after greedy NMS in each image. They have no keys yet."""
        chosen = select(snapshot, index, names, min_score)
        boxes = snapshot.table("objects")[index].read(BOX, chosen.rows)
        similarities, sizes, images = similarities[chosen.rows], areas(boxes), chosen.images
        order = np.lexsort((~np.isin(images, query.image_ids), -similarities))
        kept: dict[int, list[int]] = {}
        for row in order[similarities[order] >= floor]:
            others = kept.setdefault(images[row], [])
            shared = pairwise_intersection(boxes[row, None], boxes[others])
            if not (shared > MAX_OVERLAP * np.minimum(sizes[others], sizes[row])).any():
                others.append(row)
                category = int(chosen.categories[row])
                yield Match(
                    key="",
                    box=tuple(boxes[row].tolist()),
                    similarity=float(similarities[row]),
                    id=int(chosen.ids[row]),
                    score=round(float(chosen.scores[row]), 4),
                    category=category,
                    name=names.name(category),
                )

    best: list[Match] = []
    for index, similarities in enumerate(snapshot.table("objects").stream(compare)):
        if (similarities >= floor).any():
            best += islice(in_unit(index, similarities), count)
        if count and len(best) >= count:
            best = sorted(best, key=sort_key)[:count]
            floor = best[-1].similarity
    best.sort(key=sort_key)
    images = np.array([image_and_rank(found.id)[0] for found in best], np.int64)
    keys = snapshot.catalog.at(KEY, images).tolist()
    return [replace(found, key=key) for key, found in zip(keys, best, strict=True)]
