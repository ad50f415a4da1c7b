"""Stage: keeps the user's labels, by the content of their images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from findling.stages.average_precision import MIN_IOU
from findling.stages.boxes import pairwise_iou
from findling.stages.instances import Instances
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, Unit
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.categories import CLASS_ID, CLASS_NAME
from findling.storage_schemas.schemas.encodings import pack_masks, unpack_masks

UNWANTED = -1
SAME_LABEL_IOU = 0.7
"""A later label replaces an earlier one that it overlaps by this much."""
ROW = np.dtype(
    [("content", "u8"), ("box", "f4", 4), ("class", "i4"), ("kind", "u1"), ("mask", "O")]
)


class Kind(IntEnum):
    DRAWN = 0
    """A box that the store had not found. These are what the head has to learn."""
    JUDGED = 1
    """A found object that the user has named or rejected."""
    MEMBER = 2
    """A sample of a category that was named or dropped as a whole, so it may well be wrong."""
    CROWD = 3
    COMPLETE = 4
    """No box: the image has no other objects of this class."""


@dataclass(frozen=True)
class Labels:
    names: Mapping[int, str] = field(default_factory=dict)
    """The classes, by category id."""
    rows: Array = field(default_factory=lambda: np.zeros(0, ROW))
    """Sorted by content."""

    @classmethod
    def read(cls, unit: Unit) -> "Labels":
        rows = np.zeros(unit.metadata.shapes[stored.LABEL_CONTENT.name], ROW)
        *columns, shapes, bits = map(unit.read, stored.LABEL_ARRAYS)
        rows["content"], rows["box"], rows["class"], rows["kind"] = columns
        rows["mask"] = np.fromiter(unpack_masks(shapes, bits), object, len(rows))
        ids, names = unit.read(CLASS_ID).tolist(), unit.read(CLASS_NAME).tolist()
        return cls(dict(zip(ids, names, strict=True)), rows)

    def to_output(self) -> TaskOutput:
        columns = [self.rows[name] for name in ("content", "box", "class", "kind")]
        columns += pack_masks(self.rows["mask"].tolist())
        arrays = dict(zip(stored.LABEL_ARRAYS, columns, strict=True))
        arrays[CLASS_ID] = np.array(list(self.names))
        arrays[CLASS_NAME] = np.array(list(self.names.values()))
        stats = {"classes": len(self.names), "next_id": max(self.names, default=-1) + 1}
        return TaskOutput(arrays, stats | {"boxes": len(wanted(self.rows))})

    def of(self, content: int) -> Array:
        """Return one image's rows."""
        contents, key = self.rows["content"], np.uint64(content)
        return self.rows[contents.searchsorted(key) : contents.searchsorted(key, "right")]

    def is_complete(self, content: int, classes: Array | Sequence[int]) -> bool:
        """Tell whether an image has all its objects of these classes labelled."""
        done = complete_classes(self.of(content))
        return bool(len(done) and np.isin(classes, done).all())

    def updated(self, names: Mapping[int, str], images: Mapping[int, Array]) -> "Labels":
        """Return these labels with more rows, given by image. Classes with no example go."""
        others = self.rows[~np.isin(self.rows["content"], np.array(list(images), np.uint64))]
        rows = np.concatenate([others, *(_merged(self.of(c), new) for c, new in images.items())])
        live = set(rows["class"][rows["kind"] <= Kind.MEMBER].tolist())
        rows = rows[np.isin(rows["class"], [UNWANTED, *live])]
        rows = rows[np.lexsort((rows["class"], *rows["box"].T, rows["kind"], rows["content"]))]
        return Labels({each: names[each] for each in sorted(live - {UNWANTED})}, rows)


def wanted(rows: Array) -> Array:
    """Return the rows that are the user's own objects."""
    return np.asarray(rows[(rows["kind"] <= Kind.JUDGED) & (rows["class"] != UNWANTED)])


def complete_classes(rows: Array) -> Array:
    return np.asarray(rows["class"][rows["kind"] == Kind.COMPLETE])


def is_same_box(boxes: Array, others: Array) -> Array:
    """Return (box, other): whether they differ by no more than a file format's rounding."""
    return np.asarray((np.abs(boxes[:, None] - others) < 0.06).all(axis=2))


def with_own_boxes(found: Instances, rows: Array) -> Instances:
    """Put an image's labels, with a score of 1, in place of the objects that they speak of."""
    own, judged = wanted(rows), rows[rows["kind"] <= Kind.JUDGED]
    iou = pairwise_iou(own["box"], found.boxes)
    matches = [found[row.argmax(keepdims=True)] if row.any() else None for row in iou]
    masks = [
        match.masks[0] if mask is None and match and row.max() >= MIN_IOU else mask
        for mask, match, row in zip(own["mask"], matches, iou, strict=True)
    ]
    nothing = np.zeros(found.embeddings.shape[1], np.float32)
    embeddings = [match.embeddings[0] if match else nothing for match in matches]
    embedded = np.reshape(embeddings, (len(own), len(nothing)))
    is_labelled = (pairwise_iou(found.boxes, judged["box"]) >= MIN_IOU).any(axis=1)
    others = found[~is_labelled & ~np.isin(np.asarray(found.categories), complete_classes(rows))]
    given = Instances(own["box"], np.ones(len(own)), masks, embedded, own["class"])
    return Instances.concatenate([given, others])


def _merged(old: Array, new: Array) -> Array:
    """Join one image's rows. A box that only changes its class keeps its kind and its mask."""
    own, new = wanted(old), new.copy()
    marks = [old[old["kind"] == Kind.COMPLETE], new[new["kind"] == Kind.COMPLETE]]
    for before, now in zip(*np.nonzero(is_same_box(own["box"], new["box"])), strict=True):
        if new["class"][now] != UNWANTED:
            new["kind"][now] = own["kind"][before]
            if new["mask"][now] is None:
                new["mask"][now] = own["mask"][before]
            # A class that is split off is as completely labelled as the one that it came from.
            marks.append(marks[0][marks[0]["class"] == own["class"][before]])
            marks[-1]["class"] = new["class"][now]
    is_replaced = (pairwise_iou(old["box"], new["box"]) >= SAME_LABEL_IOU).any(axis=1)
    is_replaced |= np.isin(old["class"], complete_classes(new))
    complete = np.concatenate(marks)
    boxes = np.concatenate([old[~is_replaced], new])
    once = np.unique(complete["class"], return_index=True)[1]
    return np.concatenate([boxes[boxes["kind"] != Kind.COMPLETE], complete[once]])


class KeepLabels(Stage):
    """Keep the labels that `teach` was given, whatever else changes."""

    name = "labels"
    version = 1
    stateful = True
    backed_up = ("labels",)
    inputs = ()
    outputs = (*stored.LABEL_ARRAYS, CLASS_ID, CLASS_NAME)

    def summary(self, result: Table) -> str:
        boxes, classes = int(result.total("boxes")), int(result.total("classes"))
        return f"{classes} class(es), with {boxes} of your own boxes" if classes else ""

    def run(self, ctx: StageContext) -> Table:
        earlier = ctx.previous("labels")
        if ctx.given:
            return ctx.put("labels", [ctx.given(earlier)])
        return ctx.keep("labels") if earlier else ctx.put("labels", [Labels().to_output()])
