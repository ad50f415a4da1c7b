"""One record for an image's labels, true or predicted, whatever format they came in."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.stages.annotations.masks import LazyMask, Masks, mask_from_box
from findling.stages.boxes import Boxes
from findling.storage_schemas.errors import UsageError

MAX_TEXT_BYTES = 2 << 30
THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def as_boxes(rows: ArrayLike = ()) -> Boxes:
    return np.asarray(rows, dtype=np.float64).reshape(-1, 4)


class Annotation(NamedTuple):
    """One object, as a reader finds it."""

    box: Sequence[float]
    name: str = ""
    score: float = 1.0
    mask: LazyMask | None = None
    is_crowd: bool = False


@dataclass(frozen=True, eq=False)
class LabelledImage:
    key: str
    classes: tuple[str, ...]
    """One for each box; without boxes, the one class of the image."""
    boxes: Boxes | None = None
    """Best first. None for an image in a class folder."""
    scores: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    masks: Masks | None = None
    crowds: Boxes = field(default_factory=as_boxes)
    crowd_classes: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    normalised: bool = False
    """The boxes are fractions of the image's width and height."""
    coco_id: str | None = None
    coco_names: Mapping[str, str] = field(default_factory=dict)
    """The classes of its file by their ids, which are all that a COCO results list gives."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, on what was assumed or left out in reading it."""

    @classmethod
    def of(
        cls, key: str, annotations: Iterable[Annotation], with_masks: bool = False, **fields: Any
    ) -> "LabelledImage":
        """Rank the annotations by score, ties in their order, and set the crowds apart."""
        ranked = sorted(annotations, key=lambda each: -each.score)
        objects = [each for each in ranked if not each.is_crowd]
        crowds = [each for each in ranked if each.is_crowd]
        crowd_masks = [each.mask or mask_from_box(each.box) for each in crowds]
        return cls(
            key,
            classes=tuple(normalize("NFC", each.name) for each in objects),
            boxes=as_boxes([each.box for each in objects]),
            scores=np.array([each.score for each in objects], np.float64),
            masks=Masks([each.mask for each in objects], crowd_masks) if with_masks else None,
            crowds=as_boxes([each.box for each in crowds]),
            crowd_classes=tuple(normalize("NFC", each.name) for each in crowds),
            **fields,
        )

    def pixel_boxes(self, size: tuple[int, int] = (1, 1)) -> Boxes:
        """Return the boxes, if any, in pixels. Normalised ones need the image's `size`."""
        if self.boxes is None:
            return as_boxes()
        return self.boxes * (size * 2) if self.normalised else self.boxes


def rotated_bounds(box: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """Return the axis-aligned box that encloses `box` after a rotation about its centre."""
    x0, y0, x1, y1 = box
    cos, sin = (abs(part(math.radians(degrees))) for part in (math.cos, math.sin))
    wider = ((x1 - x0) * (cos - 1) + (y1 - y0) * sin) / 2
    taller = ((y1 - y0) * (cos - 1) + (x1 - x0) * sin) / 2
    return x0 - wider, y0 - taller, x1 + wider, y1 + taller


def parse_number(text: str) -> float:
    """Read a finite number. It may have a decimal comma, unless that could be a thousands mark."""
    value = float(text if THOUSANDS_OR_DECIMAL.fullmatch(text) else text.replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number")
    return value


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is over the 2 GB limit for a text file.", "Split it up.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def nearest_file(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that is in `folder`, or else up to two folders above."""
    paths = (place / name for place in (folder, *folder.resolve().parents[:2]) for name in names)
    return next((path for path in paths if path.is_file()), None)
