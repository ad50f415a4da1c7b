"""Chooses the images to score, and says what was left out or may have been misread."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from findling.pipeline.evaluation.metrics import Pair
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.records import LabelledImage
from findling.stages.annotations.truth import COUNT_CROWDS, files_under
from findling.stages.boxes import Boxes
from findling.stages.decoding.images import IMAGE_SUFFIXES, decode
from findling.storage_schemas.errors import FindlingError, UsageError

MAX_OVERHANG = 0.1
"""How far a box may stick out of its image without a note, as a share of the image's side."""
_ORDER = "Check the order of their numbers: COCO has x, y, width, height, and YOLO cx, cy, w, h."
_NOTES = {
    "only_in_predictions": "of the predictions pair with no truth, and were not scored, such as "
    "{}. If one holds no object, give it truth that is empty.",
    "only_in_truth": "of the truth pair with no image of the run, and were not scored, such as {}.",
    "unnamed": "of the truth are not named in the predictions, and count as misses, such as {}. "
    "If they were not in the run, give --images a folder of those that were.",
    "of_another_size": "have truth for a picture of another size or orientation, and were "
    "compared as they are, such as {}. Score the pictures that were labelled.",
    "true_overhang": "have true boxes that reach far outside the picture, such as {}. " + _ORDER,
    "overhang": "have predicted boxes that reach far outside the picture, such as {}. " + _ORDER,
    "maskless": "lack a size or the mask of some true object, and were left out of mask AP50, "
    "such as {}.",
}


@dataclass(frozen=True)
class ScoredImageCounts:
    scored: int
    without_prediction: int
    """Scored, as misses or as uncategorised."""
    without_true_box: int
    """Scored: any box there is wrong, and CorLoc counts a miss."""
    of_another_size: int
    """Scored, although the truth was drawn on a picture of another size or orientation."""
    with_true_masks: int
    """Scored, and also used for mask AP50."""
    only_in_predictions: int
    """Not scored: there is no truth for them."""
    only_in_truth: int
    """Not scored: they were not part of the run."""
    of_other_classes: int
    """Not scored: they hold none of the chosen classes."""


def select_images(
    predicted: Sequence[LabelledImage],
    truth: Sequence[LabelledImage],
    folder: Path | None,
    lists_every_image: bool,
    only_with_objects: bool,
) -> tuple[list[Pair], ScoredImageCounts, int, list[str]]:
    """Return the images to score, by key; their counts; the number of crowds; and the notes."""
    matches, files = {}, {}
    if predicted or lists_every_image:
        matches = _matched(truth, [image.key for image in predicted], "predictions")
    if folder:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Give --images the images' folder.")
        paths = files_under(folder, IMAGE_SUFFIXES)
        keys = [path.relative_to(folder).as_posix() for path in paths]
        files = {at: paths[to] for at, to in _matched(truth, keys, f"images in {folder}").items()}
    in_run = matches if lists_every_image else {*matches, *files} if folder else range(len(truth))
    run = []
    for index in sorted(in_run):
        true = truth[index]
        found = predicted[matches[index]] if index in matches else LabelledImage.of(true.key, ())
        needs_size = true.normalised and true.classes and found.classes  # or nothing can overlap
        size = found.size or (_size(files.get(index), found.key) if needs_size else None)
        run.append(Pair(found, true, true.size or size))
    pairs = [pair for pair in run if pair.true.classes or not only_with_objects]
    pairs.sort(key=lambda pair: pair.predicted.key)

    crowds = sum(len(pair.true.crowds) + len(pair.predicted.crowds) for pair in run)
    on_crowds = f"{crowds} annotation(s) with `iscrowd` 1 were left out as crowds. {COUNT_CROWDS}"
    if not any(pair.true.classes for pair in pairs):
        remedy = on_crowds if crowds else "Check --truth and --classes."
        raise UsageError("No image of the run has a true object.", remedy)
    paired = set(matches.values())
    kinds = _kinds(pairs) | {
        "only_in_predictions": [image for at, image in enumerate(predicted) if at not in paired],
        "only_in_truth": [image for at, image in enumerate(truth) if at not in in_run],
        "unnamed": [truth[at] for at in sorted(in_run) if at not in matches],
        "of_other_classes": [p.true for p in run if only_with_objects and not p.true.classes],
    }
    notes = [on_crowds] if crowds else []
    for kind, note in _NOTES.items():
        if images := kinds[kind]:
            notes.append(f"{len(images)} image(s) {note.format(repr(images[0].key))}")
    notes += dict.fromkeys(note for pair in pairs for note in pair.true.notes)
    scores = np.concatenate([pair.predicted.scores for pair in pairs])
    if any(len(pair.boxes) > 1 for pair in pairs) and np.ptp(scores) == 0:
        notes.append("Every prediction has the same `score`, or none, so they rank in file order.")
    counts = ScoredImageCounts(*(len(kinds[each.name]) for each in fields(ScoredImageCounts)))
    return pairs, counts, crowds, notes


def _kinds(pairs: Sequence[Pair]) -> dict[str, list[LabelledImage]]:
    """Sort the scored images into the kinds that are counted or noted."""
    uses_masks = any(pair.true.masks and pair.has_predicted_masks for pair in pairs)
    return {
        "scored": [p.true for p in pairs],
        "without_prediction": [p.true for p in pairs if not p.predicted.classes],
        "without_true_box": [p.true for p in pairs if not p.true.classes],
        "of_another_size": [p.predicted for p in pairs if p.predicted.size not in (None, p.size)],
        "with_true_masks": [p.true for p in pairs if p.true.masks],
        "maskless": [p.true for p in pairs if uses_masks and not p.true.masks],
        "true_overhang": [p.true for p in pairs if _overhang(p.true_boxes, p.size)],
        "overhang": [p.predicted for p in pairs if _overhang(p.boxes, p.predicted.size or p.size)],
    }


def _overhang(boxes: Boxes, size: tuple[int, int] | None) -> bool:
    if size is None or min(size) < 1:  # a file that could not be read has no pixels
        return False
    return bool((np.abs(boxes / (size * 2) - 0.5) > 0.5 + MAX_OVERHANG).any())


def _matched(truth: Sequence[LabelledImage], keys: Sequence[str], what: str) -> dict[int, int]:
    if matches := pair_names([image.key for image in truth], keys):
        return matches
    raise UsageError(
        f"The {what} and the truth have no image in common: the one begins with "
        f"{repr(keys[0]) if keys else 'nothing'}, the other with {truth[0].key!r}.",
        "Images are matched by relative path, then by file name without its suffix.",
    )


def _size(file: Path | None, key: str) -> tuple[int, int]:
    if file is None:
        raise UsageError(
            f"YOLO truth needs the size of {key}, which the predictions lack.",
            "Give the folder that holds it with --images.",
        )
    try:
        decoded = decode(file.read_bytes(), at_least=1)
    except (FindlingError, OSError) as error:
        raise UsageError(f"Cannot read the size of {file}: {error}.", "Replace it.") from None
    return decoded.width, decoded.height
