"""Reads COCO JSON: a whole file, or a list of results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, AliasPath, BaseModel, Field, NonNegativeFloat, ValidationError

from findling.stages.annotations.masks import LazyMask, mask_from_coco
from findling.stages.annotations.pairing import stem
from findling.stages.annotations.records import Annotation, LabelledImage, rotated_bounds
from findling.storage_schemas.errors import UsageError

# Ids are numbers in some tools and strings in others, and 1 becomes 1.0 in a data frame.
CocoId = Annotated[str, AfterValidator(lambda text: text.removesuffix(".0"))]


class CocoRecord(
    BaseModel, str_strip_whitespace=True, coerce_numbers_to_str=True, allow_inf_nan=False
):
    """Takes the entries of a COCO file as tools really write them."""


File = TypeVar("File", bound=CocoRecord)


class _Image(CocoRecord):
    id: CocoId
    file_name: str
    width: int | None = None
    height: int | None = None


class _Object(CocoRecord):
    image_id: CocoId
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    category_id: CocoId | None = None
    score: float | None = None
    iscrowd: bool | None = None
    segmentation: LazyMask | None = None
    rotation: float | None = Field(None, validation_alias=AliasPath("attributes", "rotation"))
    """In degrees. CVAT writes the box as it was before the rotation."""

    def annotation(self, names: Mapping[str, str], count_crowds: bool) -> Annotation:
        x, y, width, height = self.bbox
        return Annotation(
            rotated_bounds((x, y, x + width, y + height), self.rotation or 0),
            names.get(self.category_id, self.category_id) if self.category_id else "",
            1.0 if self.score is None else self.score,
            self.segmentation,
            is_crowd=bool(self.iscrowd) and not count_crowds,
        )


class _Category(CocoRecord):
    id: CocoId
    name: str


class _DetectionFile(CocoRecord):
    images: list[_Image] | None = None
    annotations: list[_Object]
    categories: list[_Category] = Field(default_factory=list)


def parse_coco_boxes(
    text: str, path: Path, truth: Sequence[LabelledImage], count_crowds: bool
) -> tuple[list[LabelledImage], bool]:
    """Return the images, and whether the file lists them. If not, `truth` explains its ids."""
    remedy = "Correct that entry. A `bbox` is x, y, width and height."
    file = parse_coco(text, path, _DetectionFile, "COCO JSON", remedy)
    names = {category.id: category.name for category in file.categories}
    if file.images is None:
        if not truth:
            raise UsageError(f"{path} lists no `images`.", "Truth must be a whole COCO file.")
        names = names or dict(truth[0].coco_names)
    groups = defaultdict(list)
    for each in file.annotations:
        groups[each.image_id].append(each.annotation(names, count_crowds))
    images = _images_by_truth(groups, truth, path) if file.images is None else file.images
    if len(ids := {image.id for image in images}) < len(images):
        raise UsageError(f"{path}: two images have the same id.", "Number them apart.")
    if unknown := groups.keys() - ids:
        raise UsageError(
            f"{path}: an annotation has image_id {min(unknown)}, which is not in `images`.",
            "Add the image, or remove its annotations.",
        )
    with_masks, labelled = any(each.segmentation for each in file.annotations), []
    for image in images:
        size = (image.width, image.height) if image.width and image.height else None
        about = {"size": size, "coco_id": image.id, "coco_names": names}
        labelled.append(LabelledImage.of(image.file_name, groups[image.id], with_masks, **about))
    return labelled, file.images is not None


def _images_by_truth(
    ids: Iterable[str], truth: Sequence[LabelledImage], path: Path
) -> list[_Image]:
    """A results list has only ids: those of COCO truth, or else file names or numbered stems."""
    keys, images = defaultdict(list), []
    for true in truth:
        keys[_without_leading_zeros(true.coco_id or stem(true.key))].append(true.key)
    for image_id in ids:
        key, *others = keys.get(_without_leading_zeros(image_id), [image_id])
        if others:
            raise UsageError(
                f"{path}: image_id {image_id} is ambiguous: it could be {key!r} or {others[0]!r}.",
                "Give the one truth file that these results were made for.",
            )
        images.append(_Image.model_construct(id=image_id, file_name=key))
    return images


def _without_leading_zeros(image_id: str) -> str:
    return image_id.lstrip("0") if image_id.isdigit() else image_id


def parse_coco(text: str, path: Path, model: type[File], kind: str, remedy: str) -> File:
    """Parse `text` into `model`. An error gives the faulty entry, and calls the format `kind`."""
    try:
        parsed = json.loads(text, object_hook=_lower_keys)  # a list holds results
        return model.model_validate({"annotations": parsed} if isinstance(parsed, list) else parsed)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be {kind}.", "Export it again.") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        cause = f"{path} is not {kind}: at {where}, {first['msg'].lower()}."
        raise UsageError(cause, remedy) from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.", "Export it again.") from None


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in record.items()}
    # Polygons are most of a file, and would take four times the memory as lists.
    if "segmentation" in lowered:
        lowered["segmentation"] = mask_from_coco(
            lowered["segmentation"], lowered.pop("mask_rle", None)
        )
    return lowered
