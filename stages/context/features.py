"""Stage: reads each image, and stores its pyramid of cells."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from findling.stages.backbone.output import TAPS
from findling.stages.backbone.runtime import GRAPH_VERSION, check_supported
from findling.stages.backbone.weights import DEFAULT_MODEL, Model, find_weights
from findling.stages.context import tokens
from findling.stages.context.pyramid import CODES, PATCH, PATCH_PIXELS, Level, hog_level, pyramid
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, spans
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, IMAGE_ARRAYS
from findling.storage_schemas.schemas.context import PAGE_CELLS
from findling.storage_schemas.schemas.spec import Array, Arrays, pack

_BLOCKS_A_SUM = 16
_DESCRIPTION = (arrays.WORKING_SIZE, arrays.SIGNATURE)


class Hog(Stage):
    """Describe every image by its gradients or its tokens, at eight scales to the octave."""

    name = "hog"
    version = 2
    inputs = ("catalog",)
    reads_images = True
    outputs = (
        *IMAGE_ARRAYS,
        arrays.PAGE_COUNT,
        arrays.PAGES,
        *_DESCRIPTION,
        *arrays.TOKEN_ARRAYS,
    )

    side: Annotated[
        int, Field(ge=PATCH_PIXELS, le=2048, description="Images shrink to this side squared.")
    ] = 448
    features: Annotated[
        Literal["hog", "dinov2"], Field(description="What a cell holds. See the `dinov2` preset.")
    ] = "hog"
    model: Annotated[Model, Field(description="For dinov2: a name or a folder.")] = DEFAULT_MODEL
    tap: Annotated[
        int, Field(ge=0, lt=TAPS, description="For dinov2: after layer 6, 9, 11 or 12 of 12.")
    ] = 3
    patches: Annotated[int, Field(ge=64, le=4096, description="For dinov2: tokens an image.")] = 784

    @cached_property
    def tokeniser(self) -> tokens.Tokeniser | None:
        if self.features == "hog":
            return None
        check_supported(weights := find_weights(self.model, "hog.model"))
        channels = weights.config["hidden_size"]
        return tokens.Tokeniser(self.model, weights.checksum, self.tap, self.patches, channels)

    def identity(self) -> Mapping[str, object]:
        if not self.tokeniser:
            return {"side": self.side}
        return asdict(self) | {"model": self.tokeniser.checksum, "graph": GRAPH_VERSION}

    def run(self, ctx: StageContext) -> Table:
        images = ctx.map_images(self)
        if not self.tokeniser:
            return images
        add_up = partial(tokens.token_moments, images)
        sums = ctx.map("moments", add_up, spans(len(images), _BLOCKS_A_SUM), scratch=True)
        projection = ctx.once("projection", partial(tokens.fit_projection, sums))
        blocks = spans(images.rows(HASHES), images.span)
        return ctx.map("cells", partial(_with_tokens, images, projection), blocks, span=images.span)

    @property
    def shorter_side(self) -> int:
        return round(14 * self.patches**0.5) if self.tokeniser else self.side

    def extract(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        scale = min(1.0, self.side / (full_size[0] * full_size[1]) ** 0.5)
        width, height = (max(1, round(length * scale)) for length in full_size)
        working = image.resize((width, height), Image.Resampling.BILINEAR)
        levels = list(pyramid(working))
        if not any(len(level.corners()) for level in levels):
            return self.blank()
        thumbnail = working.resize((PATCH_PIXELS, PATCH_PIXELS), Image.Resampling.BILINEAR)
        return {
            arrays.PAGES: _pages(() if self.tokeniser else levels),
            arrays.WORKING_SIZE: np.array(working.size),
            arrays.SIGNATURE: hog_level(thumbnail).codes,
            **(self.tokeniser.arrays(image) if self.tokeniser else {}),
        }

    def blank(self) -> Arrays:
        return {
            arrays.PAGES: _pages([]),
            arrays.WORKING_SIZE: np.zeros(2, dtype=np.int64),
            arrays.SIGNATURE: np.zeros((PATCH, PATCH, CODES), dtype=np.uint8),
            **(self.tokeniser.arrays(None) if self.tokeniser else {}),
        }


def _pages(levels: Iterable[Level]) -> Array:
    flat = (level.codes.reshape(-1, CODES) for level in levels)
    cells = np.concatenate([np.zeros((0, CODES), np.uint8), *flat])
    return np.pad(cells, ((0, -len(cells) % PAGE_CELLS), (0, 0))).reshape(-1, PAGE_CELLS, CODES)


def _with_tokens(images: Table, model: Table, ids: range) -> TaskOutput:
    """Return a block as later stages read it, with tokens in its pyramids."""
    projection, described = model.read(arrays.TOKEN_PROJECTION), []
    copied = images.each_image((*_DESCRIPTION, HASHES, GEOMETRY), ids)
    for image, own in zip(copied, tokens.stored_tokens(images, ids), strict=True):
        width, height = image[arrays.WORKING_SIZE].tolist()
        levels = list(tokens.token_levels(own, projection, (width, height))) if width else []
        if not any(len(level.corners()) for level in levels):
            levels, image = [], {**image, arrays.WORKING_SIZE: np.zeros(2, int)}
        described.append({**image, arrays.PAGES: _pages(levels)})
    return TaskOutput(pack(described))
