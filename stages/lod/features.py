"""Stage: one pass over each whole image, which gives its class token and its first candidates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import AfterValidator, Field

from findling.stages.backbone.devices import gpu_workers, has_torch
from findling.stages.backbone.runtime import GRAPH_VERSION, Precision, check_supported
from findling.stages.backbone.weights import DEFAULT_MODEL, Model, Weights, find_weights
from findling.stages.decoding.blank import is_blank
from findling.stages.lod.detector import Backend, Detector, Picture, View
from findling.stages.lod.head.model import Head, anchored_head, read_head
from findling.stages.lod.pyramid import begin_whole
from findling.stages.lod.stored import no_candidates, pack_candidates
from findling.stages.lod.tiles import Size
from findling.stages.protocol import Arrays, Stage, StageContext, Table, TaskOutput
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import BACKBONE, CLASS_TOKEN, IMAGE_ARRAYS
from findling.storage_schemas.schemas.encodings import quantise


class Features(Stage):
    """Read each image, and run DINOv2 and the instance head on the whole of it."""

    name = "features"
    version = 6
    supports_inference = True
    inputs = ("catalog",)
    reads_images = True
    outputs = (
        BACKBONE,
        stored.HEAD,
        *IMAGE_ARRAYS,
        CLASS_TOKEN,
        stored.CANDIDATE_COUNT,
        stored.CANDIDATE_BYTE_COUNT,
        *stored.CANDIDATE_ARRAYS,
    )

    model: Annotated[Model, Field(description="A Hugging Face name, or a folder.")] = DEFAULT_MODEL
    backend: Annotated[
        Backend,
        Field(description="torch uses a GPU, and is chosen for a new store if there is one."),
    ] = "onnx"
    precision: Annotated[
        Precision, Field(description="int8 (with torch, bfloat16), or the slower float32.")
    ] = "int8"
    cells: Annotated[int, Field(ge=64, le=4096, description="Patches of 14 pixels a view.")] = 480
    close_cells: Annotated[
        int, Field(ge=0, le=4096, description="Patches of a second pass over a view; 0: none.")
    ] = 0
    head: Annotated[
        str,
        Field(description="The instance head: built-in, or a file."),
        AfterValidator(anchored_head),
    ] = "built-in"

    @cached_property
    def weights(self) -> Weights:
        weights = find_weights(self.model)
        check_supported(weights)
        return weights

    @cached_property
    def _head(self) -> Head:
        head = read_head(self.head)
        if self.weights.are_called(head.backbone):
            return head
        if self.head != "built-in":
            raise UsageError(f"{self.head} was learnt with other weights.", "Learn it again.")
        raise UsageError(
            f"The built-in instance head is for {DEFAULT_MODEL}, and "
            f"{self.weights.tensors_path.parent} holds other weights.",
            "Use the published weights, or make a head with `findling learn-head`.",
        )

    def identity(self) -> Mapping[str, object]:
        named = {"model": self._head.backbone, "head": self._head.checksum}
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

    def worker_bytes(self, images: int) -> float:
        return 3e9 if self.backend == "torch" else 0

    def max_local_workers(self) -> int | None:
        return (gpu_workers() or None) if self.backend == "torch" else None

    def detector(self) -> Detector:
        return Detector(
            model=self.model,
            checksum=self._head.backbone,
            backend=self.backend,
            precision=self.precision,
            channels=self.weights.config["hidden_size"],
            patches=self.cells,
            close_patches=self.close_cells,
            head=self.head,
            head_checksum=self._head.checksum,
        )

    def run(self, ctx: StageContext) -> Table:
        checksums = {BACKBONE: [self._head.backbone], stored.HEAD: [self._head.checksum]}
        ctx.put("backbone", [TaskOutput({spec: np.array(one) for spec, one in checksums.items()})])
        return ctx.map_images(WholeImageExtractor(self.detector()))


@dataclass(frozen=True)
class WholeImageExtractor:
    detector: Detector

    @property
    def shorter_side(self) -> int:
        return self.detector.shorter_side

    @property
    def ahead(self) -> int:
        return 24 if self.detector.backend == "torch" else 0

    def blank(self) -> Arrays:
        channels = self.detector.channels
        return {
            CLASS_TOKEN: np.zeros(channels, np.int8),
            **pack_candidates(no_candidates(channels)),
        }

    def extract(self, image: Image.Image, full_size: Size) -> Arrays:
        return self.begin(image, full_size)()

    def begin(self, image: Image.Image, full_size: Size) -> Callable[[], Arrays]:
        if is_blank(image):
            return self.blank
        wait = begin_whole(self.detector, Picture(image, full_size))
        return lambda: _arrays(wait())


def _arrays(view: View) -> Arrays:
    return {CLASS_TOKEN: quantise(view.class_token, levels=16), **pack_candidates(view.candidates)}
