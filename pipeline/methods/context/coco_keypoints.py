"""Read and write COCO keypoint JSON. Labels are numbered consecutively across all categories."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from findling.pipeline.output.files import open_output
from findling.stages.annotations.coco_json import CocoId, CocoRecord, parse_coco
from findling.stages.annotations.records import read_text
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location

SIGNATURE = '{"info": {"description": "Keypoints transferred by findling"}'
_SIDE = re.compile("left|right", re.IGNORECASE)


class _KeypointImage(CocoRecord):
    id: CocoId
    file_name: str
    width: float | None = None
    height: float | None = None


class _KeypointRecord(CocoRecord):
    image_id: CocoId
    category_id: CocoId | None = None
    keypoints: list[float] | None = None
    bbox: Annotated[list[float], Field(max_length=4)] | None = None


class KeypointCategory(CocoRecord):
    id: CocoId
    name: str = "object"
    keypoints: list[str] = Field(default_factory=list)
    skeleton: list[list[int]] = Field(default_factory=list)
    flip_pairs: list[tuple[CocoId, CocoId]] | None = None


class _KeypointJson(CocoRecord):
    images: list[_KeypointImage]
    annotations: list[_KeypointRecord]
    categories: list[KeypointCategory]


class TrueKeypoint(NamedTuple):
    key: str
    label: int
    x: float
    y: float
    object_side: float
    """The longer side of its object's box."""
    object: int = 0


class FoundKeypoint(NamedTuple):
    key: str
    label: int
    x: float
    y: float
    score: float
    object: int
    """Keypoints of one image with the same number belong together."""


@dataclass(frozen=True)
class KeypointFile:
    categories: list[KeypointCategory]
    keypoints: list[TrueKeypoint]
    """Their `key` is the image's `file_name`."""
    sizes: dict[str, tuple[float, float]]
    """Width and height, of the images for which the file gives them."""
    mirrored: list[int]
    """The label that each label becomes in a mirror image, or -1 if the file does not say."""


def read_keypoints(path: Path) -> KeypointFile:
    remedy = "It needs `images`, `annotations` and `categories` with `keypoints`."
    file = parse_coco(read_text(path), path, _KeypointJson, "COCO keypoint JSON", remedy)
    names = {image.id: image.file_name for image in file.images}
    categories = {category.id: category for category in file.categories if category.keypoints}
    if len(names) < len(file.images) or len({c.id for c in file.categories}) < len(file.categories):
        raise UsageError(
            f"{path}: two images or categories have the same id.", "Number them apart."
        )
    first_label, mirrored = {}, list[int]()
    for category in categories.values():
        first = first_label[category.id] = len(mirrored)
        mirrored += [-1 if other < 0 else first + other for other in _mirrored(category, path)]

    keypoints: list[TrueKeypoint] = []
    for number, annotation in enumerate(file.annotations):
        if not annotation.keypoints:
            continue
        where = f"{path}: annotations.{number}"
        if annotation.image_id not in names:
            raise UsageError(
                f"{where} has image_id {annotation.image_id}, which is not in `images`.",
                "Add the image, or remove its annotations.",
            )
        sole = next(iter(categories)) if len(categories) == 1 else ""
        own = categories.get(annotation.category_id or sole)
        if own is None or len(annotation.keypoints) != 3 * len(own.keypoints):
            raise UsageError(
                f"{where} has {len(annotation.keypoints)} numbers in `keypoints`, and its category "
                f"names {len(own.keypoints) if own else 0} keypoints.",
                "Give x, y and visibility for each name in the category's `keypoints`.",
            )
        keypoints += _visible(annotation, names[annotation.image_id], first_label[own.id], number)
    if not keypoints:
        raise UsageError(
            f"{path} has no keypoint with a visibility above 0.", "Give COCO keypoint JSON."
        )
    sizes = {i.file_name: (i.width, i.height) for i in file.images if i.width and i.height}
    return KeypointFile(list(categories.values()), keypoints, sizes, mirrored)


def _visible(
    annotation: _KeypointRecord, name: str, first_label: int, number: int
) -> Iterator[TrueKeypoint]:
    """Yield the visible keypoints. Without a `bbox`, their own extent gives the object's size."""
    numbers = annotation.keypoints or []
    triples = zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)
    points = {index: (x, y) for index, (x, y, visible) in enumerate(triples) if visible > 0}
    spans = [max(axis) - min(axis) for axis in zip(*points.values(), strict=True)]
    side = max((annotation.bbox or [])[2:], default=0) or max(spans, default=0)
    for index, (x, y) in points.items():
        yield TrueKeypoint(name, first_label + index, x, y, side, number)


def _mirrored(category: KeypointCategory, path: Path) -> list[int]:
    """Return each keypoint's mirror partner, from `flip_pairs` or "left" and "right" in names."""
    names = [name.casefold() for name in category.keypoints]
    if category.flip_pairs is None:
        swapped = [_SIDE.sub(lambda m: "left" if m[0] == "right" else "right", n) for n in names]
        if swapped == names:
            return [-1] * len(names)
        return [names.index(name) if name in names else -1 for name in swapped]

    def index(entry: str) -> int:
        if entry.casefold() in names:
            return names.index(entry.casefold())
        if entry.isdecimal() and 1 <= int(entry) <= len(names):
            return int(entry) - 1
        raise UsageError(
            f"{path}: `flip_pairs` of {category.name} has {entry!r}, which is no keypoint.",
            "Give names, or numbers from 1 as in `skeleton`.",
        )

    mirrored = list(range(len(names))) if category.flip_pairs else [-1] * len(names)
    for one, other in category.flip_pairs:
        mirrored[index(one)], mirrored[index(other)] = index(other), index(one)
    if any(other >= 0 and mirrored[other] != own for own, other in enumerate(mirrored)):
        raise UsageError(
            f"{path}: `flip_pairs` of {category.name} pairs a keypoint twice.", "Pair each once."
        )
    return mirrored


def by_object(
    categories: Sequence[KeypointCategory], found: Sequence[FoundKeypoint]
) -> list[tuple[tuple[str, int, int], dict[int, FoundKeypoint]]]:
    """Return each object's key, number and category index, with its keypoints by their slots."""
    owners = [(c, slot) for c, one in enumerate(categories) for slot in range(len(one.keypoints))]
    objects: defaultdict[tuple[str, int, int], dict[int, FoundKeypoint]] = defaultdict(dict)
    for point in found:
        category, slot = owners[point.label]
        objects[point.key, point.object, category][slot] = point
    return sorted(objects.items())


def write_keypoints(
    out: Location,
    categories: Sequence[KeypointCategory],
    sizes: Mapping[str, tuple[int, int]],
    found: Sequence[FoundKeypoint],
) -> None:
    """Write the images of `sizes`, with an annotation for each object and category found."""
    ids = {key: number for number, key in enumerate(sorted(sizes), 1)}
    content = {
        "images": [
            {"id": number, "file_name": key, "width": sizes[key][0], "height": sizes[key][1]}
            for key, number in ids.items()
        ],
        "categories": [
            one.model_dump(exclude_none=True) | {"id": _json_id(one.id)} for one in categories
        ],
        "annotations": [
            {"id": number, "image_id": ids[key]} | _annotation(categories[category], points)
            for number, ((key, _, category), points) in enumerate(by_object(categories, found), 1)
        ],
    }
    with open_output(out, SIGNATURE) as file:
        file.write(f"{SIGNATURE}, {json.dumps(content)[1:]}\n")


def _json_id(identifier: str) -> int | str:
    return int(identifier) if identifier.isdecimal() else identifier


def _annotation(category: KeypointCategory, points: Mapping[int, FoundKeypoint]) -> dict[str, Any]:
    numbers, scores = [0.0] * 3 * len(category.keypoints), [0.0] * len(category.keypoints)
    for slot, point in points.items():
        numbers[3 * slot : 3 * slot + 3] = round(point.x, 2), round(point.y, 2), 2
        scores[slot] = round(point.score, 3)
    xs, ys = ([numbers[3 * slot + axis] for slot in points] for axis in (0, 1))
    width, height = round(max(xs) - min(xs), 2), round(max(ys) - min(ys), 2)
    return {
        "category_id": _json_id(category.id),
        "keypoints": numbers,
        "keypoint_scores": scores,
        "num_keypoints": len(points),
        "score": max(scores),
        "bbox": [min(xs), min(ys), width, height],
        "area": round(width * height, 2),
        "iscrowd": 0,
    }
