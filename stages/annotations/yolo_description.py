"""What the `data.yaml` and `classes.txt` of a YOLO data set say about its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, PositiveInt, ValidationError

from findling.stages.annotations.records import MAX_DEPTH, read_text
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import OUTPUT_MARKER

MAX_YAML_CHARACTERS = 2_000_000
_REMEDY = "Correct or remove it."


@dataclass(frozen=True)
class YoloMetadata:
    names: Mapping[str, str]
    """By class number."""
    begin_with_boxes: bool | None
    """True if long rows are a box with keypoints, False if polygons, and None if not stated."""
    keypoint_values: int | None


class _DataYaml(BaseModel):
    names: list[str] | dict[str, str] = []
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    task: Literal["pose", "segment", "obb"] | None = None


def read_metadata(folder: Path) -> YoloMetadata:
    """Read the nearest of each file, in `folder` or up to two folders above."""
    places = [folder, *folder.resolve().parents[:2]]

    def nearest(*names: str) -> Path | None:
        paths = (place / name for place in places for name in names)
        return next((path for path in paths if path.is_file()), None)

    path = nearest("data.yaml", "data.yml", "dataset.yaml")
    data = _read_yaml(path) if path else _DataYaml()
    names = data.names
    classes = nearest("classes.txt")
    if classes and (not names or nearest("classes.txt", path.name if path else "") == classes):
        names = list(filter(None, map(str.strip, read_text(classes).splitlines())))
    boxed = None
    if data.kpt_shape or data.task or nearest(OUTPUT_MARKER):  # findling exports no keypoints
        boxed = data.task == "pose" if data.task else data.kpt_shape is not None
    return YoloMetadata(
        names if isinstance(names, dict) else {str(n): name for n, name in enumerate(names)},
        boxed,
        data.kpt_shape[0] * data.kpt_shape[1] if boxed and data.kpt_shape else None,
    )


def _read_yaml(path: Path) -> _DataYaml:
    """Read the flat fields only, so that YAML aliases are never expanded and cannot fill memory."""
    text = read_text(path)
    if len(text) > MAX_YAML_CHARACTERS:
        raise UsageError(
            f"{path} is over the limit of {MAX_YAML_CHARACTERS:,} characters.", _REMEDY
        )
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):  # unlike loading, this does not recurse
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UsageError(f"{path} is nested too deeply.", _REMEDY)
        content = yaml.load(text, yaml.BaseLoader)  # all as strings
        if isinstance(content, dict) and content.get("task") not in ("pose", "segment", "obb"):
            content.pop("task", None)
        return _DataYaml.model_validate(content)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} is not YAML: {cause}", _REMEDY) from None
    except ValidationError as error:
        field, *_ = error.errors(include_input=False)[0]["loc"] or ["names"]
        raise UsageError(f"{path} has no readable `{field}`.", _REMEDY) from None
