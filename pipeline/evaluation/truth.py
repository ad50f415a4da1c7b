"""Recognises the format of each truth path, and reads it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from findling.pipeline.evaluation.coco_json import read_coco_truth
from findling.pipeline.evaluation.records import TrueImage
from findling.pipeline.evaluation.voc_xml import read_voc
from findling.pipeline.evaluation.yolo_text import label_files, read_yolo
from findling.pipeline.exports.image_list import source_keys
from findling.stages.decoding import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError

_FORMATS = (
    "Give a COCO JSON file, a folder of VOC XML or YOLO text files, "
    "or a folder that holds one folder of images for each class."
)


def read_truth(paths: Sequence[str | Path]) -> list[TrueImage]:
    distinct = {path.resolve(): path for path in (Path(each).expanduser() for each in paths)}
    truth = [image for path in distinct.values() for image in _by_source_key(_read(path), path)]
    if not truth:
        raise UsageError("The truth holds no images.", _FORMATS)
    if len({image.boxes is None for image in truth}) > 1:
        raise UsageError("The truth mixes boxes with class folders.", "Score each on its own.")
    return truth


def only_classes(truth: Sequence[TrueImage], classes: Sequence[str]) -> list[TrueImage]:
    """Drop the objects of other classes, whatever the letter case. Images stay, in order."""
    known = {name.casefold(): name for image in truth for name in image.classes}
    for name in classes:
        if name.casefold() not in known:
            raise UsageError(
                f"The truth has no class {name!r}.", f"It has: {', '.join(sorted(known.values()))}."
            )
    wanted = {name.casefold() for name in classes}
    filtered = []
    for image in truth:
        kept = [index for index, name in enumerate(image.classes) if name.casefold() in wanted]
        boxes = None if image.boxes is None else image.boxes[kept]
        filtered.append(replace(image, classes=tuple(image.classes[i] for i in kept), boxes=boxes))
    return filtered


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files with these suffixes at any depth, sorted, without hidden ones."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )


def _by_source_key(truth: list[TrueImage], path: Path) -> list[TrueImage]:
    """Undo the renaming of a findling export, whose labels someone may since have corrected."""
    keys = source_keys(path) if path.is_dir() else {}
    return [replace(each, key=keys.get(PurePosixPath(each.key).stem, each.key)) for each in truth]


def _read(path: Path) -> list[TrueImage]:
    if not path.exists():
        raise UsageError(f"The truth {path} does not exist.", _FORMATS)
    if not path.is_dir():
        if path.suffix.lower() != ".json":
            raise UsageError(f"The truth {path} is neither a folder nor a .json file.", _FORMATS)
        return read_coco_truth(path)
    if annotations := files_under(path, {".xml"}):
        return [read_voc(each, path) for each in annotations]
    if labels := label_files(files_under(path, {".txt"})):
        return read_yolo(labels, path)
    images = [each.relative_to(path) for each in files_under(path, IMAGE_SUFFIXES)]
    classed = [TrueImage(each.as_posix(), each.parts[:1]) for each in images if each.parent.name]
    # With one folder, such as `images/`, any grouping would be pure.
    if len({image.classes for image in classed}) < 2:
        raise UsageError(f"Found no truth in {path}.", _FORMATS)
    return classed
