"""Stage: the kNN graph of images, by the cosine similarity of fc6 features."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from findling.stages.graph import neighbours
from findling.storage_schemas.schemas.lod_paper import SUMMARY
from findling.storage_schemas.schemas.spec import ArraySpec

WIDTH_RATIO = 4096 / 384
"""The length of fc6 over that of the class token, for which the base class estimates its time."""


@dataclass(frozen=True)
class PaperNeighbours(neighbours.Neighbours):
    """Find each image's neighbours by the cosine of their summaries."""

    vector: ClassVar[ArraySpec] = SUMMARY

    count: Annotated[int, Field(ge=1, le=500, description="Neighbours per image.")] = 100

    def superlinear_seconds(self, images: int) -> float:
        return WIDTH_RATIO * super().superlinear_seconds(images)
