"""The backbone's tokens for every image."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from PIL import Image
from pydantic import AfterValidator, Field

from findling.stages.backbone.runtime import (
    GRAPH_VERSION,
    Precision,
    check_supported,
    grid_for,
    load_backbone,
)
from findling.stages.backbone.weights import DEFAULT_MODEL, Weights, anchored, find_weights
from findling.stages.protocol import Stage, Work
from findling.storage_schemas.arrays import IMAGE_ARRAYS
from findling.storage_schemas.encodings import pack_tokens, quantise
from findling.storage_schemas.lod_arrays import BACKBONE, CELL_COUNT, CLASS_TOKEN, GRID, TOKENS
from findling.storage_schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.units import Piece

BLANK_RANGE = 2
"""An image whose every band stays within this many grey levels holds nothing."""


def is_blank(image: Image.Image) -> bool:
    return all(np.ptp(extremes) <= BLANK_RANGE for extremes in image.getextrema())


@dataclass(frozen=True)
class Features(Stage):
    """Read each image, and describe it as a grid of DINOv2 tokens."""

    name: ClassVar[str] = "features"
    version: ClassVar[int] = 1
    applies: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("catalog",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        BACKBONE,
        *IMAGE_ARRAYS,
        GRID,
        CELL_COUNT,
        TOKENS,
        CLASS_TOKEN,
    )

    model: Annotated[
        str,
        Field(min_length=1, description="A Hugging Face name, or a folder."),
        AfterValidator(anchored),
    ] = DEFAULT_MODEL
    precision: Annotated[Precision, Field(description="int8, or the slower float32.")] = "int8"
    cells: Annotated[int, Field(ge=64, le=4096, description="Cells of 14 pixels an image.")] = 480
    levels: Annotated[
        float, Field(ge=0.5, le=2, description="Steps per typical token value; more is larger.")
    ] = 0.85

    @cached_property
    def weights(self) -> Weights:
        weights = find_weights(self.model)
        check_supported(weights)
        return weights

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | {"model": self.weights.checksum, "backend": f"onnx-{GRAPH_VERSION}"}

    def describer(self) -> "TokenDescriber":
        config = self.weights.config
        return TokenDescriber(
            **asdict(self),
            checksum=self.weights.checksum,
            channels=config["hidden_size"],
            shorter_side=round(self.cells**0.5 * config["patch_size"]),
        )

    def run(self, work: Work) -> None:
        work.put("backbone", [Piece({BACKBONE: np.array([self.weights.checksum])})])
        work.map_images(self.describer())


@dataclass(frozen=True)
class TokenDescriber:
    model: str
    precision: Precision
    cells: int
    levels: float
    checksum: str
    channels: int
    shorter_side: int

    def describe(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        if is_blank(image):
            return self.blank()
        grid = grid_for(*full_size, self.cells)
        backbone = load_backbone(self.model, self.checksum, self.precision)
        class_token, tokens = backbone.tokens(image, *grid)
        return {
            GRID: np.array(grid),
            TOKENS: pack_tokens(tokens, self.levels),
            CLASS_TOKEN: quantise(class_token, levels=16),
        }

    def blank(self) -> Arrays:
        return {
            GRID: np.zeros(2, np.int16),
            TOKENS: np.zeros((0, self.channels // 2), np.uint8),
            CLASS_TOKEN: np.zeros(self.channels, np.int8),
        }
