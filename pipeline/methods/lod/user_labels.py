"""Turns label files, and the gallery's file, into labels of a store's own images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from findling.pipeline.progress import log
from findling.pipeline.snapshot.names import Names, checked_name, names_for, read_registry
from findling.pipeline.snapshot.object_table import images_in
from findling.pipeline.snapshot.objects import UNCATEGORISED
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.annotations.masks import LazyMask
from findling.stages.annotations.pairing import forms, pair_names
from findling.stages.annotations.records import LabelledImage
from findling.stages.annotations.truth import read_truth
from findling.stages.lod.teaching.labels import ROW, UNWANTED, Kind, Labels, is_same_box
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import categories as ledger
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, KEY, STATUS, Status
from findling.storage_schemas.schemas.encodings import Mask
from findling.storage_schemas.schemas.spec import Array

MAX_CLASSES, MAX_BOXES, MAX_BOXES_AN_IMAGE = 200, 500_000, 5000
MEMBERS = 60
"""The objects that stand for a category which is named as a whole."""
_NO_BOX = (0, 0, 0, 0)
_NAMES_FILE = re.compile(rb'\W*"\s*(names|drop|objects|revision)\s*"', re.IGNORECASE)


def with_files(snapshot: Snapshot, labels: Labels, paths: Sequence[Path], partial: bool) -> Labels:
    """Return a store's `labels` with those of the files added. The gallery's files come last."""
    galleries = [path for path in paths if _is_names_file(path)]
    others = [path for path in paths if path not in galleries]
    truths = [read_truth([path]) for path in others]
    if any(truth[0].masks and truth[0].masks.valid for truth in truths):
        truths = [read_truth(others)]  # PNG masks take their classes from the other files
    for truth in truths:
        labels = _Lesson(snapshot, labels).of_truth(truth, partial)
    for path in galleries:
        labels = _Lesson(snapshot, labels).of_gallery(path)
    if not labels.names:
        raise UsageError("The labels hold no object that is wanted.", "Label at least one.")
    if len(labels.names) > MAX_CLASSES or len(labels.rows) > MAX_BOXES:
        cause = f"A store can be taught {MAX_CLASSES} classes and {MAX_BOXES:,} boxes at most."
        raise UsageError(cause, "Give fewer.")
    return labels


def _is_names_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_NAMES_FILE.match(file.read(1000).replace(b"\0", b"")))


@dataclass
class _Lesson:
    """Collects the rows that one file, or one set of truth, adds."""

    snapshot: Snapshot
    labels: Labels
    names: dict[int, str] = field(default_factory=dict)
    rows: dict[int, list[tuple[object, ...]]] = field(default_factory=lambda: defaultdict(list))
    """By content, without it."""

    def of_truth(self, truth: Sequence[LabelledImage], partial: bool) -> Labels:
        self.names = dict(self.labels.names)
        given = sorted({name for image in truth for name in image.classes})
        if len(given) > MAX_CLASSES:
            raise UsageError(f"The labels have over {MAX_CLASSES} classes.", "Give fewer.")
        classes = {name: self._class(name, Names()) for name in given}
        for note in {note: None for image in truth for note in image.notes}:
            log.warning("%s", note)
        ids = _image_ids(self.snapshot, [image.key for image in truth])
        wanted = np.array(list(ids.values()))
        contents = self.snapshot.images.at(HASHES, wanted)[:, 1].tolist()
        sizes = self.snapshot.images.at(GEOMETRY, wanted)[:, :2].tolist()
        images = zip(ids, contents, sizes, _found_boxes(self.snapshot, wanted), strict=True)
        for index, content, (width, height), found in images:
            image, self.rows[content] = truth[index], []  # of copies, the last counts
            if image.boxes is None:  # in a class folder, so its best object is meant
                self.snapshot.require("objects")
                image = replace(image, boxes=found[:1], classes=image.classes[: len(found)])
            elif not partial:  # labels of nothing but empty images speak of every class
                marked = classes.values() or self.names
                self.rows[content] = [(_NO_BOX, each, Kind.COMPLETE, None) for each in marked]
            boxes = _checked(image.pixel_boxes((width, height)), image, (width, height))
            is_found = is_same_box(boxes, found).any(axis=1)
            masks = _masks(image, boxes, (width, height))
            kinds = np.where(is_found, Kind.JUDGED, Kind.DRAWN)
            self.rows[content] += zip(boxes, map(classes.get, image.classes), kinds, masks)  # noqa: B905
            self.rows[content] += ((box, UNWANTED, Kind.CROWD, None) for box in image.crowds)
        return self._added_to(self.labels)

    def of_gallery(self, path: Path) -> Labels:
        from findling.pipeline.snapshot.corrections import edits_by_image

        names, labels = names_for(self.snapshot, path), self.labels

        def renamed(category: int) -> int:
            return UNWANTED if category in names.drop else self._class(names.name(category), names)

        if labels.names:
            rows, classes = labels.rows.copy(), {each: renamed(each) for each in labels.names}
            rows["class"] = [classes.get(each, UNWANTED) for each in rows["class"].tolist()]
            labels = Labels(self.names, rows)
        elif names.names or names.drop or names.edits:
            for content, box, category in _members(self.snapshot):
                if category != UNCATEGORISED or category in {*names.names, *names.drop}:
                    self.rows[content].append((box, renamed(category), Kind.MEMBER, None))
            labels = self._added_to(labels)
        for image_id, edits in edits_by_image(self.snapshot, names.edits).items():
            content = int(self.snapshot.images.at(HASHES, np.array([image_id]))[0, 1])
            size = self.snapshot.images.at(GEOMETRY, np.array([image_id]))[0, :2].tolist()
            for edit in edits:
                if edit.was and edit.was != edit.box:
                    self.rows[content].append((edit.was, UNWANTED, Kind.JUDGED, None))
                if edit.box:
                    (box,) = _checked(np.array([edit.box]), LabelledImage(edit.key, ()), size)
                    kind = Kind.JUDGED if edit.was == edit.box else Kind.DRAWN
                    self.rows[content].append((box, self._class(edit.name, names), kind, None))
        return self._added_to(labels)

    def _class(self, given: str, names: Names) -> int:
        """Return a class's id: the one that it has, or its category's, or else a new one."""
        try:
            name = checked_name(given) or "object"
        except ValueError as error:
            raise UsageError(f"In the labels, {error}.", "Rename the class.") from None
        first_free = max([self.snapshot.next_category_id - 1, *self.labels.names]) + 1
        known = (each for each, its_name in self.names.items() if its_name == name)
        own = names.category(name)
        inherited = [own] if own is not None and 0 <= own < first_free else []
        free = (each for each in chain(inherited, count(first_free)) if each not in self.names)
        category = next(chain(known, free))
        self.names[category] = name
        return category

    def _added_to(self, labels: Labels) -> Labels:
        images = {c: np.array([(c, *row) for row in rows], ROW) for c, rows in self.rows.items()}
        self.rows.clear()
        return labels.updated(self.names, images)


def _image_ids(snapshot: Snapshot, keys: Sequence[str]) -> Mapping[int, int]:
    """Map places in `keys` to the ids of images that were read, by rising id."""
    wanted, known = {form for key in keys for form in forms(key)}, dict[int, str]()
    for index, own in enumerate(snapshot.catalog.stream(lambda unit: unit.read(KEY).tolist())):
        rows = enumerate(own, index * snapshot.catalog.span)
        known |= {image_id: key for image_id, key in rows if wanted & forms(key)}
    ids = np.array(list(known), np.int64)
    ids = ids[snapshot.images.at(STATUS, ids) == Status.OK].tolist()
    pairs = pair_names(keys, [known[image_id] for image_id in ids])
    if lacking := [key for index, key in enumerate(keys) if index not in pairs]:
        cause = f"The store lacks {len(lacking)} of the labelled images, such as {lacking[0]!r}."
        remedy = "Check their names, and run `findling resume` first if they are new."
        if not pairs:
            raise UsageError(cause, remedy)
        log.warning("%s %s", cause, remedy)
    return {index: ids[row] for index, row in sorted(pairs.items(), key=lambda pair: pair[1])}


def _found_boxes(snapshot: Snapshot, ids: Array) -> Iterator[Array]:
    """Yield the boxes of each image's objects, best first. `ids` must be sorted."""
    if "categories" not in snapshot.finished:  # as after an interrupted `teach`
        yield from np.zeros((len(ids), 0, 4))
        return
    for places in snapshot.table("objects").units_of(ids).values():
        for image in images_in(snapshot, ids[places].tolist()):
            yield np.array([found.box for found in image.objects]).reshape(-1, 4)


def _checked(boxes: Array, image: LabelledImage, size: Sequence[int]) -> Array:
    """Return the boxes within the image, or say why they cannot be of it."""
    width, height = size
    inside = boxes.clip(0, [width, height] * 2)
    if image.size not in (None, (width, height)) and not image.normalised:
        cause = f"{image.key} was labelled at {image.size}, but upright it is {(width, height)}."
        raise UsageError(cause, "Label the images at their own size, and turned upright.")
    if len(boxes) > MAX_BOXES_AN_IMAGE:
        raise UsageError(f"{image.key} has over {MAX_BOXES_AN_IMAGE:,} boxes.", "Give fewer.")
    for box in boxes[~(inside[:, 2:] > inside[:, :2]).all(axis=1)].round(2).tolist():
        cause = f"The box {box} has no area within {image.key}, which is {width} × {height}."
        raise UsageError(cause, "Correct it, or delete it.")
    return np.asarray(inside)


def _masks(image: LabelledImage, boxes: Array, size: tuple[int, int]) -> Iterator[Mask | None]:
    """Yield each box's own mask, if the labels have one."""
    drawers: Sequence[LazyMask | None] = image.masks.objects if image.masks else ()
    for index, (x0, y0, x1, y1) in enumerate(np.rint(boxes).astype(int).tolist()):
        draw = drawers[index] if len(drawers) == len(boxes) else None
        try:
            whole = coco_mask.decode(draw(*size)) > 0 if draw else np.zeros((0, 0), bool)
        except ValueError as error:
            raise UsageError(f"Cannot draw a mask of {image.key}: {error}.", "Mend it.") from None
        mask = whole[y0:y1, x0:x1]
        yield mask.copy() if mask.sum() > 0.8 * whole.sum() else None  # or it is another box's


def _members(snapshot: Snapshot) -> Iterator[tuple[int, Array, int]]:
    """Yield the content, box and category of some confident objects of each category."""
    exemplars = read_registry(snapshot).exemplars
    contents, boxes, categories, weights = (exemplars[spec] for spec in ledger.EXEMPLAR_ARRAYS)
    for category in np.unique(categories).tolist():
        for row in np.flatnonzero((categories == category) & (weights >= 0.5))[:MEMBERS]:
            yield int(contents[row]), boxes[row], category
