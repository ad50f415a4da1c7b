"""Reads COCO JSON, as truth or as predictions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AliasPath, Field, model_validator

from findling.stages.annotations.coco_records import CocoId, CocoRecord, parse_coco
from findling.stages.annotations.masks import LazyMask, TrueMasks, mask_from_box
from findling.stages.annotations.pairing import stem
from findling.stages.annotations.records import (
    PredictedImage,
    TrueImage,
    as_boxes,
    read_text,
    refuse_fractions,
    rotated_bounds,
)
from findling.storage_schemas.errors import UsageError

_Length = Annotated[float, Field(ge=0)]


class _CocoImage(CocoRecord):
    id: CocoId
    file_name: str
    width: int | None = None
    height: int | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


class _BoxAnnotation(CocoRecord):
    image_id: CocoId
    bbox: tuple[float, float, _Length, _Length]
    category_id: CocoId | None = None
    score: float | None = None
    iscrowd: bool | None = None
    segmentation: LazyMask | None = None
    rotation: float | None = Field(None, validation_alias=AliasPath("attributes", "rotation"))
    """In degrees. CVAT writes the box as it was before the rotation."""

    @property
    def corners(self) -> tuple[float, float, float, float]:
        x, y, width, height = self.bbox
        return rotated_bounds((x, y, x + width, y + height), self.rotation or 0)

    def class_name(self, names: Mapping[str, str]) -> str | None:
        return self.category_id and names.get(self.category_id, self.category_id)


class _CocoCategory(CocoRecord):
    id: CocoId
    name: str


class _DetectionFile(CocoRecord):
    images: list[_CocoImage] | None = None
    annotations: list[_BoxAnnotation]
    categories: list[_CocoCategory] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_results_list(cls, content: object) -> object:
        return {"annotations": content} if isinstance(content, list) else content


def read_coco_truth(path: Path, count_crowds: bool) -> list[TrueImage]:
    file = _parse(read_text(path), path, count_crowds)
    if file.images is None:
        raise UsageError(f"{path} lists no `images`.", "Truth must be a whole COCO file.")
    names = {category.id: category.name for category in file.categories}
    has_masks, truth = any(each.segmentation for each in file.annotations), []
    for image, annotations in _by_image(file.images, file.annotations, path):
        objects = [each for each in annotations if not each.iscrowd]
        crowds = [each for each in annotations if each.iscrowd]
        truth.append(
            TrueImage(
                image.file_name,
                classes=tuple(each.class_name(names) or "object" for each in objects),
                boxes=as_boxes([each.corners for each in objects]),
                crowds=as_boxes([each.corners for each in crowds]),
                crowd_classes=tuple(each.class_name(names) or "object" for each in crowds),
                size=image.size,
                coco_id=image.id,
                coco_names=names,
                masks=_true_masks(image, annotations) if has_masks else None,
            )
        )
    return truth


def _true_masks(image: _CocoImage, annotations: Sequence[_BoxAnnotation]) -> TrueMasks | None:
    """Return None unless every object has a mask, or a correct prediction could count as wrong."""
    objects = [each.segmentation for each in annotations if not each.iscrowd]
    crowds = [
        each.segmentation or mask_from_box(each.corners) for each in annotations if each.iscrowd
    ]
    if image.size is None or not all(objects):
        return None
    return TrueMasks(image.size, [mask for mask in objects if mask], crowds)


def parse_coco_predictions(
    text: str, path: Path, truth: Sequence[TrueImage], count_crowds: bool
) -> tuple[list[PredictedImage], bool]:
    """Return the predictions, and whether they include the images where nothing was found."""
    file = _parse(text, path, count_crowds)
    names = {category.id: category.name for category in file.categories}
    if file.images is not None:
        return [
            _predicted(image.file_name, annotations, names, image.size)
            for image, annotations in _by_image(file.images, file.annotations, path)
        ], True

    # A results list has only ids: those of COCO truth, or else file names or numbered stems.
    keys, names = defaultdict(list), names or dict(truth[0].coco_names)
    for true in truth:
        keys[_without_leading_zeros(true.coco_id or stem(true.key))].append(true.key)
    predictions = []
    for image_id, annotations in _grouped(file.annotations).items():
        key, *others = keys.get(_without_leading_zeros(image_id), [image_id])
        if others:
            raise UsageError(
                f"{path}: image_id {image_id} is ambiguous: it could be {key!r} or {others[0]!r}.",
                "Give the one truth file that these results were made for.",
            )
        predictions.append(_predicted(key, annotations, names, None))
    return predictions, False


def _without_leading_zeros(image_id: str) -> str:
    return image_id.lstrip("0") if image_id.isdigit() else image_id


def _predicted(
    key: str,
    annotations: Sequence[_BoxAnnotation],
    names: Mapping[str, str],
    size: tuple[int, int] | None,
) -> PredictedImage:
    objects = [each for each in annotations if not each.iscrowd]
    return PredictedImage.ranked(
        key,
        [each.corners for each in objects],
        [1.0 if each.score is None else each.score for each in objects],
        [each.class_name(names) for each in objects],
        [each.segmentation for each in objects],
        size=size,
        crowds=len(annotations) - len(objects),
    )


def _grouped(annotations: Iterable[_BoxAnnotation]) -> dict[str, list[_BoxAnnotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation.image_id].append(annotation)
    return groups


def _by_image(
    images: Sequence[_CocoImage], annotations: Iterable[_BoxAnnotation], path: Path
) -> list[tuple[_CocoImage, list[_BoxAnnotation]]]:
    groups, ids = _grouped(annotations), {image.id for image in images}
    if len(ids) < len(images):
        raise UsageError(f"{path}: two images have the same id.", "Number them apart.")
    if unknown := groups.keys() - ids:
        raise UsageError(
            f"{path}: an annotation has image_id {min(unknown)}, which is not in `images`.",
            "Add the image, or remove its annotations.",
        )
    return [(image, groups.get(image.id, [])) for image in images]


def _parse(text: str, path: Path, count_crowds: bool) -> _DetectionFile:
    remedy = "Correct that entry. A `bbox` is x, y, width and height."
    file = parse_coco(text, path, _DetectionFile, "COCO JSON", remedy)
    refuse_fractions(max((max(each.bbox) for each in file.annotations), default=0), path)
    if count_crowds:
        for annotation in file.annotations:
            annotation.iscrowd = False
    return file
