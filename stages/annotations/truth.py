"""Recognises the format of each path of truth or predictions, and reads it."""

import csv
import io
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path, PurePosixPath

from findling.stages.annotations.box_csv import parse_box_csv
from findling.stages.annotations.coco_json import parse_coco_boxes
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.records import LabelledImage, nearest_file, read_text
from findling.stages.annotations.voc_cvat import read_voc_masks, read_xml
from findling.stages.annotations.yolo import label_files, read_yolo
from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import OUTPUT_MARKER

_FORMATS = (
    "Give a COCO JSON, CVAT XML or CSV file, a folder of VOC XML, YOLO text or instance masks, "
    "or a folder that holds one folder of images for each class."
)
COUNT_CROWDS = "If each is one object, as CVAT's masks are, count them with --count-crowds."
_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "test", "images", "masks"}


def read_predictions(
    path: Path, truth: Sequence[LabelledImage], count_crowds: bool = False
) -> tuple[list[LabelledImage], bool]:
    """Read a COCO or CSV file. Also return whether it lists the images where nothing was found."""
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
        images, is_whole = parse_coco_boxes(text, path, truth, count_crowds)
    else:
        images, is_whole = parse_box_csv(text, path), False
    return _in_pixels(images, path), is_whole


def read_truth(paths: Sequence[str | Path], *, count_crowds: bool = False) -> list[LabelledImage]:
    distinct = {path.resolve(): path for path in (Path(each).expanduser() for each in paths)}
    truth: list[LabelledImage] = []
    for path in distinct.values():
        images = _read(path, count_crowds)
        keys = _source_keys(path if path.is_dir() else path.parent)
        if path.is_file() and {image.key for image in images} <= set(keys.values()):
            keys = {}  # it merely lies in an export, and was not renamed
        truth += (_as_truth(image, keys) for image in images)
    if not truth:
        raise UsageError("The truth holds no images.", _FORMATS)
    if len({image.boxes is None for image in truth}) > 1:
        raise UsageError("The truth mixes boxes with class folders.", "Score each on its own.")
    return _with_masks_joined(truth)


def _as_truth(image: LabelledImage, source_keys: dict[str, str]) -> LabelledImage:
    # Unless every object has a mask, a correct prediction could count as wrong.
    has_masks = image.masks and image.size and all(image.masks.objects)
    return replace(
        image,
        key=source_keys.get(PurePosixPath(image.key).stem, image.key),
        classes=tuple(name or "object" for name in image.classes),
        masks=image.masks if has_masks else None,
    )


def _with_masks_joined(truth: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Where an image has both boxes and a PNG of masks, merge the two into one record."""
    masked = [image for image in truth if image.masks and image.masks.valid]
    boxed = [image for image in truth if not (image.masks and image.masks.valid)]
    pairs = pair_names([image.key for image in masked], [image.key for image in boxed])
    for source, target in pairs.items():
        size = boxed[target].size or masked[source].size
        boxed[target] = replace(boxed[target], masks=masked[source].masks, size=size)
    return boxed + [image for index, image in enumerate(masked) if index not in pairs]


def only_classes(truth: Sequence[LabelledImage], classes: Sequence[str]) -> list[LabelledImage]:
    """Drop the objects of other classes, whatever the letter case. Every image is kept."""
    known = {name.casefold(): name for image in truth for name in image.classes}
    for name in classes:
        if name.casefold() not in known:
            remedy = f"It has: {', '.join(sorted(known.values())) or 'none'}."
            if crowds := sum(len(image.crowds) for image in truth):
                remedy += f" {crowds} annotation(s) were left out as crowds. {COUNT_CROWDS}"
            raise UsageError(f"The truth has no class {name!r}.", remedy)
    wanted, filtered = {name.casefold() for name in classes}, []
    for image in truth:
        kept = [name.casefold() in wanted for name in image.classes]
        boxes, masks = None if image.boxes is None else image.boxes[kept], image.masks
        if masks and not all(kept):
            objects = list(compress(masks.objects, kept))
            masks = None if masks.valid else replace(masks, objects=objects)
        names = tuple(compress(image.classes, kept))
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


def _source_keys(folder: Path) -> dict[str, str]:
    """Return each image's key by its stem in the export that `folder` is part of, if any."""
    path = nearest_file(folder, "images.csv")
    # An export for CVAT has no marker.
    if not path or not any(path.with_name(n).is_file() for n in (OUTPUT_MARKER, "annotations.xml")):
        return {}
    try:
        rows = csv.DictReader(io.StringIO(read_text(path)), restval="")
        return {PurePosixPath(row["file"]).stem: row["key"] for row in rows}
    except (csv.Error, KeyError):
        raise UsageError(f"{path} is not as findling wrote it.", "Restore or remove it.") from None


def _in_pixels(images: list[LabelledImage], path: Path) -> list[LabelledImage]:
    """Return the images, unless their coordinates are evidently fractions."""
    boxes = (each for image in images for each in (image.pixel_boxes(), image.crowds))
    if 0 < max((each.max(initial=0) for each in boxes), default=0) <= 1:
        raise UsageError(f"{path}: no coordinate is above 1.", "Give pixels, not fractions.")
    return images


def _read(path: Path, count_crowds: bool) -> list[LabelledImage]:
    if not path.exists():
        raise UsageError(f"The truth {path} does not exist.", _FORMATS)
    if not path.is_dir():
        if path.suffix.lower() == ".xml":
            return _in_pixels(read_xml(path, path.parent), path)
        if path.suffix.lower() not in (".json", ".csv", ".tsv"):
            remedy = "Unpack it." if path.suffix.lower() == ".zip" else _FORMATS
            raise UsageError(f"The truth {path} is not a folder, JSON, XML or CSV.", remedy)
        return read_predictions(path, (), count_crowds)[0]
    labels = label_files(files_under(path, {".txt"}))
    if annotations := files_under(path, {".xml"}):
        truth = _in_pixels([image for file in annotations for image in read_xml(file, path)], path)
        note = f"{path} was read as VOC XML. For its YOLO labels, give a folder with only those."
        return [replace(each, notes=(note,)) for each in truth] if labels else truth
    if labels:
        return read_yolo(labels, path)
    for file in files_under(path, {".json"}):
        if '"annotations"' in read_text(file):
            raise UsageError(f"The truth {path} is a folder with COCO JSON in it.", f"Give {file}.")
    images = [each.relative_to(path) for each in files_under(path, IMAGE_SUFFIXES)]
    classed = [
        LabelledImage(each.as_posix(), each.parts[:1]) for each in images if each.parent.name
    ]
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
