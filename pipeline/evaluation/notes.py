"""Sentences on what a score leaves out, and on signs that an input was misread."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from findling.stages.annotations.records import PredictedImage, TrueImage
from findling.stages.boxes import Boxes

MAX_OVERHANG = 0.1
"""How far a box may stick out of its image without a note, as a share of the image's side."""
_ORDER = "Check the order of their numbers: COCO has x, y, width, height, and YOLO cx, cy, w, h."


def on_unpaired(
    predicted: Sequence[PredictedImage],
    true: Sequence[TrueImage],
    matches: Mapping[int, int],
    in_run: Sequence[TrueImage],
) -> Iterator[str]:
    paired, run = set(matches.values()), set(in_run)
    yield from _note(
        [image.key for index, image in enumerate(predicted) if index not in paired],
        "of the predictions pair with no truth, and were not scored",
        "If one holds no object, give it truth that is empty.",
    )
    yield from _note(
        [image.key for image in true if image not in run],
        "of the truth pair with no image of the run, and were not scored",
    )
    yield from _note(
        [image.key for index, image in enumerate(true) if image in run and index not in matches],
        "of the truth are not named in the predictions, and count as misses",
        "If they were not in the run, give --images a folder of those that were.",
    )


def on_scored(pairs: Sequence[tuple[PredictedImage, TrueImage]]) -> Iterator[str]:
    yield from dict.fromkeys(note for _, true in pairs for note in true.notes)
    if pairs[0][1].boxes is None:
        return
    yield from _note(
        [p.key for p, true in pairs if p.size and true.size and p.size != true.size],
        "have truth for a picture of another size or orientation, and were compared as they are",
        "Score the pictures that were labelled.",
    )
    yield from _note(
        [
            t.key
            for p, t in pairs
            if _overhang(t.boxes, (1, 1) if t.normalised else t.size or p.size)
        ],
        "have true boxes that reach far outside the picture",
        _ORDER,
    )
    yield from _note(
        [p.key for p, true in pairs if _overhang(p.objects.boxes, p.size or true.size)],
        "have predicted boxes that reach far outside the picture",
        _ORDER,
    )
    if any(true.masks for _, true in pairs) and any(any(p.objects.masks) for p, _ in pairs):
        yield from _note(
            [true.key for _, true in pairs if not true.masks],
            "lack a size or the mask of some true object, and were left out of mask AP50",
        )
    scores = np.concatenate([predicted.objects.scores for predicted, _ in pairs])
    if any(len(predicted.objects.scores) > 1 for predicted, _ in pairs) and np.ptp(scores) == 0:
        yield "Every prediction has the same `score`, or none, so they rank in the file's order."


def _overhang(boxes: Boxes | None, size: tuple[int, int] | None) -> bool:
    if boxes is None or size is None:
        return False
    return bool((np.abs(boxes / (size * 2) - 0.5) > 0.5 + MAX_OVERHANG).any())


def _note(keys: Sequence[str], what: str, remedy: str = "") -> Iterator[str]:
    if keys:
        yield f"{len(keys)} image(s) {what}, such as {keys[0]!r}. {remedy}".rstrip()
