"""Lays a names file's edits over the stored objects, so that every reader sees them.

Objects keep their rows, and so their ids: a rejected one goes to a category that is dropped, and a
drawn one follows the others of its image. templates/matching.js matches by the same rules.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from findling.pipeline.progress import log
from findling.pipeline.snapshot.names import Edit, Names
from findling.pipeline.snapshot.objects import UNCATEGORISED
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import pairwise_iou
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import BOX, EMBEDDING, SCORE
from findling.storage_schemas.schemas.encodings import pack_masks, unpack_masks
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, pack
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Unit

REJECTED = -2
MIN_IOU, MIN_IOU_UNSURE = 0.5, 0.7
"""An edit finds its object from this IoU. A rejection or a drawn box must not take a neighbour."""
SAME_IOU = 0.9
"""From here two boxes show the same thing, so a mask still fits, and a second one is a double."""
_CATEGORY = replace(arrays.CATEGORY, counts=arrays.OBJECT_COUNT)
"""Stored without counts, since its rows are those of the objects."""
_STORED = (BOX, SCORE, EMBEDDING, arrays.MASK_SHAPE, arrays.MASK_BITS)


def corrected(snapshot: Snapshot, names: Names) -> tuple[Snapshot, Names]:
    """Return the store as the edits leave it, and the names with an id for each new class."""
    if not names.edits:
        return snapshot, names
    next_id = snapshot.next_category_id
    known = {each: name for each, name in names.names.items() if each < next_id}
    drop = frozenset({REJECTED, *(each for each in names.drop if each < next_id)})
    names = replace(names, names=known, drop=drop)
    ids = range(UNCATEGORISED, next_id)
    new = {e.name: None for e in names.edits if e.box and names.category(e.name) not in ids}
    names = replace(names, names=known | dict(enumerate(new, next_id)))
    edits = edits_by_image(snapshot, names.edits)
    units = {image // snapshot.table("objects").span for image in edits}
    load = lru_cache(4)(partial(_corrected_unit, snapshot, names, edits))
    stored = {stage: snapshot.table(stage) for stage in ("objects", "categories")}
    tables = {stage: _Table(t.files, t.record, units, load) for stage, t in stored.items()}
    return replace(snapshot, corrected=tables), names


def edits_by_image(snapshot: Snapshot, edits: Sequence[Edit]) -> dict[int, list[Edit]]:
    """Find each edit's image by its content, or else by its key. Of copies, the key decides."""
    keys = [hash64(edit.key.encode(errors="replace")) for edit in edits]
    hashes = snapshot.images.read(arrays.HASHES)
    wanted = np.array([*keys, *(edit.content or 0 for edit in edits)], np.uint64)
    is_read = snapshot.images.read(arrays.STATUS) == arrays.Status.OK
    ids: dict[tuple[int | None, int | None], int] = {}
    for image in np.flatnonzero(np.isin(hashes, wanted).any(axis=1) & is_read)[::-1].tolist():
        key, content = hashes[image].tolist()
        ids[key, content] = ids[None, content] = ids[key, None] = image
    found: dict[int, list[Edit]] = defaultdict(list)
    lost: list[Edit] = []
    for key, edit in zip(keys, edits, strict=True):
        tries = [(None, edit.content)] if edit.content else []
        known = [ids[each] for each in [(key, edit.content), *tries, (key, None)] if each in ids]
        (found[known[0]] if known else lost).append(edit)
    if lost:
        said = "In the names file, %d corrections are for images that the store lacks, such as %s."
        log.warning(said, len(lost), lost[0].key)
    return dict(found)


def _match(edits: Sequence[Edit], boxes: Array) -> tuple[dict[int, int], Array]:
    """Pair edits with objects, the highest IoU first. Also flag the objects that are doubles.

    The right box counts as well as the old one, since the store may have been taught it.
    """
    was, right = (
        pairwise_iou(np.array([box or (0, 0, 0, 0) for box in column]), boxes)
        for column in ([edit.was for edit in edits], [edit.box for edit in edits])
    )
    iou = np.maximum(was, right)
    least = np.array([MIN_IOU if edit.was and edit.box else MIN_IOU_UNSURE for edit in edits])
    pairs = np.argwhere(iou >= least[:, None]).tolist()
    rows: dict[int, int] = {}
    for number, row in sorted(pairs, key=lambda pair: -iou[pair[0], pair[1]]):
        if number not in rows and row not in rows.values():
            rows[number] = row
    is_adjusted = np.array([bool(edit.was and edit.box) and edit.was != edit.box for edit in edits])
    return rows, (iou[is_adjusted] >= SAME_IOU).any(axis=0)


def _corrected_image(image: Arrays, edits: Sequence[Edit], names: Names) -> Arrays:
    # Of two edits to one object, the later counts.
    edits = list({edit.was or (edit.box,): edit for edit in edits}.values())
    rows, is_double = _match(edits, image[BOX])
    drawn = [number for number, edit in enumerate(edits) if edit.box and number not in rows]
    rows |= {number: row for row, number in enumerate(drawn, len(is_double))}
    masks = unpack_masks(image[arrays.MASK_SHAPE], image[arrays.MASK_BITS]) + [None] * len(drawn)
    columns = {
        spec: np.concatenate(
            [image[spec], np.zeros((len(drawn), *image[spec].shape[1:]), spec.dtype)]
        )
        for spec in (BOX, SCORE, EMBEDDING, _CATEGORY)
    }
    columns[_CATEGORY][np.flatnonzero(is_double)] = REJECTED
    for number, row in rows.items():
        box, name = edits[number].box, edits[number].name
        columns[_CATEGORY][row] = names.category(name) if box else REJECTED
        if box:
            if pairwise_iou(np.array([box]), columns[BOX][row, None]).item() < SAME_IOU:
                masks[row] = None
            columns[BOX][row], columns[SCORE][row] = box, 1
    return columns | dict(zip(_STORED[3:], pack_masks(masks), strict=True))


def _corrected_unit(
    snapshot: Snapshot, names: Names, edits: dict[int, list[Edit]], index: int
) -> Arrays:
    objects = snapshot.table("objects")
    counts = objects[index].read(arrays.OBJECT_COUNT)
    ids = range(index * objects.span, index * objects.span + len(counts))
    categories = np.split(
        snapshot.table("categories")[index].read(arrays.CATEGORY), counts.cumsum()
    )
    images = []
    for number, image, own in zip(ids, objects.each_image(_STORED, ids), categories, strict=False):
        whole = {**image, _CATEGORY: own}
        images.append(_corrected_image(whole, edits[number], names) if number in edits else whole)
    packed = pack(images)
    return packed | {arrays.CATEGORY: packed[_CATEGORY]}


@dataclass(frozen=True)
class _Unit(Unit):
    arrays: Arrays

    def view(self, spec: ArraySpec) -> Array:
        return spec.conform(self.arrays[spec]) if spec in self.arrays else super().view(spec)


@dataclass(frozen=True)
class _Table(Table):
    edited: set[int]
    load: Callable[[int], Arrays]

    def __getitem__(self, index: int) -> Unit:
        unit = super().__getitem__(index)
        return _Unit(unit.files, unit.metadata, self.load(index)) if index in self.edited else unit
