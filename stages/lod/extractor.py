"""One image's tokens, and its candidate objects, while its pixels are at hand."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image, ImageOps

from findling.stages.backbone.output import BackboneOutput
from findling.stages.backbone.runtime import Precision, grid_for, load_backbone
from findling.stages.decoding.blank import is_blank, is_featureless
from findling.stages.lod.head.network import Head, read_head
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.backbone import CLASS_TOKEN
from findling.storage_schemas.schemas.encodings import Mask, pack_masks, pack_tokens, quantise
from findling.storage_schemas.schemas.spec import Array, Arrays

MIN_CONFIDENCE = 0.003
FINE_ABOVE = 0.06
"""A weaker candidate will not be a label, so a coarse mask will do."""
FINE_PIXELS, COARSE_PIXELS = 32, 7
"""Across a cell, at most."""


@dataclass(frozen=True)
class TokenExtractor:
    model: str
    checksum: str
    precision: Precision
    channels: int
    cells: int
    close_cells: int
    levels: float
    head: str
    head_checksum: str
    """Empty if there is no head for these weights."""

    @property
    def shorter_side(self) -> int:
        return round(max(20 * math.sqrt(self.cells), 14 * math.sqrt(self.close_cells)))

    def extract(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        return self._begin(image, full_size)()

    def blank(self) -> Arrays:
        return {
            stored.GRID: np.zeros(2, np.int16),
            stored.TOKENS: np.zeros((0, self.channels // 2), np.uint8),
            CLASS_TOKEN: np.zeros(self.channels, np.int8),
            **_candidate_arrays([], [], []),
        }

    def _request(self, image: Image.Image, rows: int, columns: int) -> Callable[[], BackboneOutput]:
        sight = load_backbone(self.model, self.checksum, self.precision).forward(
            image, rows, columns
        )
        return lambda: sight

    def _begin(self, image: Image.Image, full_size: tuple[int, int]) -> Callable[[], Arrays]:
        if is_blank(image):
            return self.blank
        grid = grid_for(*full_size, self.cells)
        views = [self._request(image, *grid)]
        if self.close_cells and self.head_checksum:
            # Mirrored, so that its mistakes are not those of the first look.
            close = grid_for(*full_size, self.close_cells)
            views.append(self._request(ImageOps.mirror(image), *close))
        fine = _at_most(image, grid[0] * grid[1] * FINE_PIXELS**2)
        return lambda: self._finish(fine, [wait() for wait in views])

    def _finish(self, image: Image.Image, sights: Sequence[BackboneOutput]) -> Arrays:
        arrays = {
            **self.blank(),
            stored.GRID: np.array(sights[0].grid),
            stored.TOKENS: pack_tokens(sights[0].tokens, self.levels),
            CLASS_TOKEN: quantise(sights[0].class_token, levels=16),
        }
        if self.head_checksum and not is_featureless(image):
            arrays |= _candidates(_load_head(self.head, self.head_checksum), image, sights)
        return arrays


@dataclass(frozen=True)
class BatchExtractor(TokenExtractor):
    """The same, with PyTorch."""

    ahead: ClassVar[int] = 24

    def begin(self, image: Image.Image, full_size: tuple[int, int]) -> Callable[[], Arrays]:
        return self._begin(image, full_size)

    def _request(self, image: Image.Image, rows: int, columns: int) -> Callable[[], BackboneOutput]:
        from findling.stages.backbone.accelerated import load_torch_backbone

        backbone = load_torch_backbone(self.model, self.checksum, self.precision)
        return backbone.request(image, rows, columns)


def _at_most(image: Image.Image, pixels: int) -> Image.Image:
    scale = (pixels / (image.width * image.height)) ** 0.5
    if scale >= 1:
        return image
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)


@functools.cache
def _load_head(setting: str, checksum: str) -> Head:
    head = read_head(setting)
    if head is None or head.checksum != checksum:
        raise FindlingError(
            f"The instance head {setting} is not that of this run.",
            "Give every machine the same file, and the same release of findling.",
        )
    return head


def _candidates(head: Head, image: Image.Image, sights: Sequence[BackboneOutput]) -> Arrays:
    from findling.stages.lod.head.decoding import gather, matrix_nms, wholeness
    from findling.stages.lod.head.refining import MaskRefiner

    found, *closer = (gather(head.predict(sight.layers)) for sight in sights)
    found += [candidate.mirrored() for look in closer for candidate in look]
    cells = len(sights[0].tokens)
    fine, coarse = (
        MaskRefiner(image, cells),
        MaskRefiner(_at_most(image, cells * COARSE_PIXELS**2), cells),
    )
    boxes, confidences, masks = [], [], []
    for candidate in matrix_nms(found, MIN_CONFIDENCE):
        guide = fine if candidate.confidence > FINE_ABOVE else coarse
        if outline := guide.outline(candidate.soft_mask, candidate.box):
            boxes.append(outline.box)
            confidences.append(candidate.confidence * wholeness(candidate.soft_mask))
            masks.append(outline.mask)
    return _candidate_arrays(boxes, confidences, masks)


def _candidate_arrays(
    boxes: Sequence[Array], confidences: Sequence[float], masks: Sequence[Mask]
) -> Arrays:
    shapes, bits = pack_masks(masks)
    return {
        stored.CANDIDATE_BOX: np.array(boxes, np.float32).reshape(-1, 4),
        stored.CANDIDATE_CONFIDENCE: np.array(confidences, np.float32),
        stored.CANDIDATE_SHAPE: shapes,
        stored.CANDIDATE_BITS: bits,
    }
