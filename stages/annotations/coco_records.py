"""Tolerant parsing of COCO JSON, shared by the readers of boxes and of keypoints."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from findling.stages.annotations.masks import mask_from_coco
from findling.storage_schemas.errors import UsageError

# Ids are numbers in some tools and strings in others, and 1 becomes 1.0 in a data frame.
CocoId = Annotated[str, AfterValidator(lambda text: text.removesuffix(".0"))]


class CocoRecord(BaseModel):
    model_config = ConfigDict(
        str_strip_whitespace=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


File = TypeVar("File", bound=CocoRecord)


def parse_coco(text: str, path: Path, model: type[File], kind: str, remedy: str) -> File:
    """Parse `text` into `model`. An error gives the faulty entry, and calls the format `kind`."""
    try:
        return model.model_validate(json.loads(text, object_hook=_lower_keys))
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
