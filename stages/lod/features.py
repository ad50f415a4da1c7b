"""The backbone's tokens, and the instance head's candidates, for every image."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field

from findling.stages.backbone.devices import gpu_workers, has_torch
from findling.stages.backbone.runtime import GRAPH_VERSION, Precision, check_supported
from findling.stages.backbone.weights import DEFAULT_MODEL, Weights, anchored, find_weights
from findling.stages.lod.extractor import BatchExtractor, TokenExtractor
from findling.stages.lod.head.network import Head, read_head
from findling.stages.lod.prior import anchored_file
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.backbone import BACKBONE, CELL_COUNT, CLASS_TOKEN
from findling.storage_schemas.schemas.common import IMAGE_ARRAYS
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput


@dataclass(frozen=True)
class Features(Stage):
    """Read each image, describe it as a grid of DINOv2 tokens, and outline its candidates."""

    name: ClassVar[str] = "features"
    version: ClassVar[int] = 3
    supports_inference: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("catalog",)
    reads_images: ClassVar[bool] = True
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        BACKBONE,
        stored.HEAD,
        *IMAGE_ARRAYS,
        stored.GRID,
        CELL_COUNT,
        stored.TOKENS,
        CLASS_TOKEN,
        stored.CANDIDATE_COUNT,
        stored.CANDIDATE_BYTE_COUNT,
        *stored.CANDIDATE_ARRAYS,
    )

    model: Annotated[
        str,
        Field(min_length=1, description="A Hugging Face name, or a folder."),
        AfterValidator(anchored),
    ] = DEFAULT_MODEL
    backend: Annotated[
        Literal["onnx", "torch"],
        Field(description="torch uses a GPU, and is chosen for a new store if there is one."),
    ] = "onnx"
    precision: Annotated[
        Precision, Field(description="int8 (with torch, bfloat16), or the slower float32.")
    ] = "int8"
    cells: Annotated[int, Field(ge=64, le=4096, description="Cells of 14 pixels an image.")] = 480
    close_cells: Annotated[
        int, Field(ge=0, le=4096, description="Cells of a second look, for small objects; 0: none.")
    ] = 0
    levels: Annotated[
        float, Field(ge=0.5, le=2, description="Steps per typical token value; more is larger.")
    ] = 0.85
    head: Annotated[
        str,
        Field(description="The instance head: built-in, none, or a file."),
        AfterValidator(anchored_file),
    ] = "built-in"

    @cached_property
    def weights(self) -> Weights:
        weights = find_weights(self.model)
        check_supported(weights)
        return weights

    @cached_property
    def _fitting_head(self) -> Head | None:
        head = read_head(self.head)
        return head if head and self.weights.are_called(head.backbone) else None

    @property
    def checksum(self) -> str:
        """Of the weights, as their head gives it: a store then lasts as long as its head does."""
        return self._fitting_head.backbone if self._fitting_head else self.weights.checksum

    @property
    def head_checksum(self) -> str:
        """Empty if there is no head for these weights."""
        return self._fitting_head.checksum if self._fitting_head else ""

    def identity(self) -> Mapping[str, object]:
        named = {"model": self.checksum, "head": self.head_checksum}
        return asdict(self) | named | {"graph": GRAPH_VERSION}

    def check_with(self, stages: Sequence[Stage]) -> None:
        if 0 < self.close_cells < self.cells:
            raise UsageError(
                "features.close_cells is below features.cells.", "Raise it, or give 0."
            )
        if self.backend == "torch" and not has_torch():
            raise UsageError(
                "features.backend is torch, and PyTorch or Transformers is not installed.",
                "Install findling's `gpu` extra, or start anew with --set features.backend=onnx.",
            )
        if self.head == "none" or self.head_checksum:
            return
        if self.head != "built-in":
            raise UsageError(f"{self.head} was learnt with other weights.", "Learn it again.")
        raise UsageError(
            f"The built-in instance head is for {DEFAULT_MODEL}, and "
            f"{self.weights.tensors_path.parent} holds other weights.",
            "Use the published weights, or make a head with `findling learn-head`. With --set "
            "features.head=none it runs without one, and finds far fewer objects.",
        )

    def worker_bytes(self, images: int) -> float:
        return 3e9 if self.backend == "torch" else 0

    def max_local_workers(self) -> int | None:
        return (gpu_workers() or None) if self.backend == "torch" else None

    def extractor(self) -> TokenExtractor:
        kind = BatchExtractor if self.backend == "torch" else TokenExtractor
        settings = {name: value for name, value in asdict(self).items() if name != "backend"}
        return kind(
            **settings,
            checksum=self.checksum,
            head_checksum=self.head_checksum,
            channels=self.weights.config["hidden_size"],
        )

    def run(self, ctx: StageContext) -> Table:
        checksums = {BACKBONE: self.checksum, stored.HEAD: self.head_checksum}
        ctx.put(
            "backbone", [TaskOutput({spec: np.array([text]) for spec, text in checksums.items()})]
        )
        return ctx.map_images(self.extractor())
