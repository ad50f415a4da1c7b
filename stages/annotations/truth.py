"""Recognises the format of each truth path, and reads it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from findling.stages.annotations.coco_json import read_coco_truth
from findling.stages.annotations.image_list import source_keys
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.records import TrueImage, read_text, refuse_fractions
from findling.stages.annotations.voc_masks import read_voc_masks
from findling.stages.annotations.voc_xml import read_voc
from findling.stages.annotations.yolo_text import label_files, read_yolo
from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError

_FORMATS = (
    "Give a COCO JSON file, a folder of VOC XML, YOLO text or instance mask files, "
    "or a folder that holds one folder of images for each class."
)
COUNT_CROWDS = "If each is one object, as CVAT's masks are, count them with --count-crowds."
_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "test", "images", "masks"}


def read_truth(paths: Sequence[str | Path], *, count_crowds: bool = False) -> list[TrueImage]:
    distinct = {path.resolve(): path for path in (Path(each).expanduser() for each in paths)}
    truth = [
        image
        for path in distinct.values()
        for image in _by_source_key(_read(path, count_crowds), path)
    ]
    if not truth:
        raise UsageError("The truth holds no images.", _FORMATS)
    if len({image.boxes is None for image in truth}) > 1:
        raise UsageError("The truth mixes boxes with class folders.", "Score each on its own.")
    return _with_masks_joined(truth)


def _with_masks_joined(truth: Sequence[TrueImage]) -> list[TrueImage]:
    """Where an image has both boxes and a PNG of masks, merge the two into one record."""
    boxed = [image for image in truth if not image.is_only_masks]
    masked = [image for image in truth if image.is_only_masks]
    pairs = pair_names([image.key for image in masked], [image.key for image in boxed])
    for source, target in pairs.items():
        boxed[target] = replace(boxed[target], masks=masked[source].masks)
    return boxed + [image for index, image in enumerate(masked) if index not in pairs]


def only_classes(truth: Sequence[TrueImage], classes: Sequence[str]) -> list[TrueImage]:
    """Drop the objects of other classes, whatever the letter case. Every image is kept."""
    known = {name.casefold(): name for image in truth for name in image.classes}
    for name in classes:
        if name.casefold() not in known:
            remedy = f"It has: {', '.join(sorted(known.values())) or 'none'}."
            if crowds := sum(len(image.crowds) for image in truth):
                remedy += f" {crowds} annotation(s) were left out as crowds. {COUNT_CROWDS}"
            raise UsageError(f"The truth has no class {name!r}.", remedy)
    wanted = {name.casefold() for name in classes}
    filtered = []
    for image in truth:
        kept = [index for index, name in enumerate(image.classes) if name.casefold() in wanted]
        boxes = None if image.boxes is None else image.boxes[kept]
        masks = image.masks
        if masks and masks.valid:  # a PNG's objects have no classes
            masks = masks if len(kept) == len(image.classes) else None
        elif masks:
            masks = replace(masks, objects=[masks.objects[index] for index in kept])
        names = tuple(image.classes[index] for index in kept)
        filtered.append(replace(image, classes=names, boxes=boxes, masks=masks))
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


def _read(path: Path, count_crowds: bool) -> list[TrueImage]:
    if not path.exists():
        raise UsageError(f"The truth {path} does not exist.", _FORMATS)
    if not path.is_dir():
        if path.suffix.lower() != ".json":
            raise UsageError(f"The truth {path} is neither a folder nor a .json file.", _FORMATS)
        return read_coco_truth(path, count_crowds)
    labels = label_files(files_under(path, {".txt"}))
    if annotations := files_under(path, {".xml"}):
        truth = [read_voc(each, path) for each in annotations]
        corners = (each.boxes.max(initial=0) for each in truth if each.boxes is not None)
        refuse_fractions(max(corners), path)
        note = f"{path} was read as VOC XML. For its YOLO labels, give a folder with only those."
        return [replace(each, notes=(note,)) for each in truth] if labels else truth
    if labels:
        return read_yolo(labels, path)
    for file in files_under(path, {".json"}):
        if '"annotations"' in read_text(file):
            raise UsageError(f"The truth {path} is a folder with COCO JSON in it.", f"Give {file}.")
    images = [each.relative_to(path) for each in files_under(path, IMAGE_SUFFIXES)]
    classed = [TrueImage(each.as_posix(), each.parts[:1]) for each in images if each.parent.name]
    # With one folder, such as `images/`, any grouping would be pure.
    if len(folders := {image.classes[0] for image in classed}) > 1:
        if {name.lower() for name in folders} <= _NOT_CLASSES:
            raise UsageError(
                f"The folders in {path} are not classes: {', '.join(sorted(folders))}.",
                "Give the one that holds the truth, or repeat --truth for each.",
            )
        return classed
    if images and all(each.suffix.lower() == ".png" for each in images):
        return [read_voc_masks(path / each, path) for each in images]
    raise UsageError(f"Found no truth in {path}.", _FORMATS)
