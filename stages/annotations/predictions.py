"""Recognises the format of a file of predictions, COCO JSON or a box CSV, and reads it."""

from collections.abc import Sequence
from pathlib import Path

from findling.stages.annotations.box_csv import parse_box_csv
from findling.stages.annotations.coco_json import parse_coco_predictions
from findling.stages.annotations.records import PredictedImage, TrueImage, read_text


def read_predictions(
    path: Path, truth: Sequence[TrueImage], *, count_crowds: bool = False
) -> tuple[list[PredictedImage], bool]:
    """Return the predictions, and whether they include the images where nothing was found."""
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
        return parse_coco_predictions(text, path, truth, count_crowds)
    return parse_box_csv(text, path), False
