"""Reads predictions from a store's records, COCO JSON or a box CSV."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage
from findling.stages.annotations.box_csv import parse_box_csv
from findling.stages.annotations.coco_json import parse_coco_predictions
from findling.stages.annotations.masks import found_shape
from findling.stages.annotations.records import Candidate, PredictedImage, TrueImage, read_text


def read_predictions(
    source: str | Path | Iterable[FoundImage],
    truth: Sequence[TrueImage],
    *,
    count_crowds: bool = False,
) -> tuple[list[PredictedImage], bool]:
    """Return the predictions, and whether they include the images where nothing was found."""
    if not isinstance(source, str | Path):
        with_masks = any(image.masks for image in truth)
        return [_from_found(image, with_masks) for image in source], True
    path = Path(source).expanduser()
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
        return parse_coco_predictions(text, path, truth, count_crowds)
    return parse_box_csv(text, path), False


def _from_found(image: FoundImage, with_masks: bool) -> PredictedImage:
    candidates = [
        Candidate(
            each.box,
            each.score,
            None if each.category == UNCATEGORISED else str(each.category),
            found_shape(each) if with_masks else None,
        )
        for each in image.objects
    ]
    return PredictedImage.ranked(image.key, candidates, (image.width, image.height))
