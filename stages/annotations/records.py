"""Predictions and truth as scoring sees them, whatever format they came in."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from findling.stages.annotations.masks import LazyMask, TrueMasks
from findling.stages.boxes import Boxes
from findling.stages.instances import Instances
from findling.storage_schemas.errors import UsageError

MAX_TEXT_BYTES = 2 << 30
MAX_DEPTH = 30
"""The deepest nesting that is read in YAML and XML."""


def as_boxes(rows: ArrayLike = ()) -> Boxes:
    return np.asarray(rows, dtype=np.float64).reshape(-1, 4)


def rotated_bounds(box: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """Return the axis-aligned box that encloses `box` after a rotation about its centre."""
    x0, y0, x1, y1 = box
    cos, sin = (abs(part(math.radians(degrees))) for part in (math.cos, math.sin))
    wider = ((x1 - x0) * (cos - 1) + (y1 - y0) * sin) / 2
    taller = ((y1 - y0) * (cos - 1) + (x1 - x0) * sin) / 2
    return x0 - wider, y0 - taller, x1 + wider, y1 + taller


def refuse_fractions(largest: float, path: Path) -> None:
    """Refuse a file whose `largest` coordinate shows that it holds fractions, not pixels."""
    if 0 < largest <= 1:
        raise UsageError(f"{path}: no coordinate is above 1.", "Give pixels, not fractions.")


@dataclass(frozen=True, eq=False, slots=True)
class PredictedImage:
    key: str
    objects: Instances[LazyMask]
    """Best first."""
    size: tuple[int, int] | None
    crowds: int
    """How many annotations were left out for `iscrowd`."""

    @classmethod
    def ranked(
        cls,
        key: str,
        boxes: Sequence[Sequence[float]] = (),
        scores: Sequence[float] = (),
        categories: Sequence[Hashable] = (),
        masks: Sequence[LazyMask | None] = (),
        *,
        size: tuple[int, int] | None = None,
        crowds: int = 0,
    ) -> "PredictedImage":
        """Sort the objects by score. A category of None means uncategorised."""
        objects = Instances(
            as_boxes(boxes),
            np.array(scores, np.float64),
            masks or [None] * len(boxes),
            np.empty((len(boxes), 0)),
            np.array(categories, object),
        )
        return cls(key, objects.best_first(), size, crowds)

    @property
    def category(self) -> Hashable:
        """The category of the best object, or None."""
        return (
            None if self.objects.categories is None else next(iter(self.objects.categories), None)
        )


@dataclass(frozen=True, eq=False)
class TrueImage:
    key: str
    classes: tuple[str, ...]
    """One for each box; without boxes, the one class of the image."""
    boxes: Boxes | None = None
    crowds: Boxes = field(default_factory=as_boxes)
    crowd_classes: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    normalised: bool = False
    """The boxes are fractions of the image's width and height."""
    coco_id: str | None = None
    coco_names: Mapping[str, str] = field(default_factory=dict)
    """The classes of its file by their ids, which are all that a COCO results list gives."""
    masks: TrueMasks | None = None
    is_only_masks: bool = False
    """Its boxes were derived from its masks, so boxes from other truth replace them."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, on what was assumed or left out in reading it."""


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is over the 2 GB limit for a text file.", "Split it up.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
