"""Predictions and truth as scoring sees them, whatever format they came in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from findling.pipeline.evaluation.metrics import Boxes
from findling.stages.annotations.masks import Shape, TrueMasks
from findling.storage_schemas.errors import UsageError

MAX_TEXT_BYTES = 2 << 30
MAX_LEVELS = 30
"""Of nesting, in YAML and XML."""


def as_boxes(rows: ArrayLike = ()) -> Boxes:
    return np.asarray(rows, dtype=np.float64).reshape(-1, 4)


def around_turned(box: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """Return the upright box around `box` once that is turned about its centre."""
    x0, y0, x1, y1 = box
    cos, sin = (abs(part(math.radians(degrees))) for part in (math.cos, math.sin))
    wider = ((x1 - x0) * (cos - 1) + (y1 - y0) * sin) / 2
    taller = ((y1 - y0) * (cos - 1) + (x1 - x0) * sin) / 2
    return x0 - wider, y0 - taller, x1 + wider, y1 + taller


def refuse_fractions(largest: float, path: Path) -> None:
    """Refuse a file of pixel coordinates, given the largest, if they are fractions instead."""
    if 0 < largest <= 1:
        raise UsageError(f"{path}: no coordinate is above 1.", "Give pixels, not fractions.")


@dataclass(frozen=True)
class Candidate:
    box: Sequence[float]
    score: float
    category: str | None
    mask: Shape | None = None


@dataclass(frozen=True, eq=False, slots=True)
class PredictedImage:
    key: str
    boxes: Boxes
    """Best first."""
    scores: NDArray[np.float64]
    category: str | None
    """Of the best box."""
    size: tuple[int, int] | None
    masks: Sequence[Shape | None]
    crowds: int = 0
    """How many annotations were left out for `iscrowd`."""

    @classmethod
    def ranked(
        cls,
        key: str,
        candidates: Sequence[Candidate] = (),
        size: tuple[int, int] | None = None,
        crowds: int = 0,
    ) -> "PredictedImage":
        """Sort the candidates by score; ties keep their order."""
        best_first = sorted(candidates, key=lambda candidate: -candidate.score)
        return cls(
            key,
            as_boxes([candidate.box for candidate in best_first]),
            np.array([candidate.score for candidate in best_first], dtype=np.float64),
            best_first[0].category if best_first else None,
            size,
            [candidate.mask for candidate in best_first],
            crowds,
        )


@dataclass(frozen=True, eq=False)
class TrueImage:
    key: str
    classes: tuple[str, ...]
    """One for each box; without boxes, the one class of the image."""
    boxes: Boxes | None = None
    crowds: Boxes = field(default_factory=as_boxes)
    size: tuple[int, int] | None = None
    normalised: bool = False
    """The boxes are fractions of the image's width and height."""
    coco_id: str | None = None
    masks: TrueMasks | None = None
    is_only_masks: bool = False
    """Its boxes are those of its masks, and give way to any that other truth has."""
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
