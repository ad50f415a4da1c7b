"""Runs the backbone and the instance head on one window of a picture, and embeds small crops."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from findling.stages.backbone.output import BackboneOutput, pixels_for
from findling.stages.backbone.runtime import Backbone, Precision, grid_for, load_backbone
from findling.stages.decoding.blank import is_featureless
from findling.stages.instances import Instances
from findling.stages.lod.head.model import Head, read_head
from findling.stages.lod.head.network import Floats
from findling.stages.lod.stored import no_candidates
from findling.stages.lod.tiles import Size, Window
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.lod import TUNED_HEAD
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.units import Unit

if TYPE_CHECKING:
    from findling.stages.backbone.accelerated import TorchBackbone

Backend = Literal["onnx", "torch"]

MIN_CONFIDENCE = 0.01
FINE_ABOVE = 0.06
"""A weaker candidate is seldom exported, so a coarse mask will do."""
FINE_PIXELS, TILE_PIXELS, COARSE_PIXELS = 32, 14, 7
"""A mask's pixels across a patch: at most, in a whole picture and in a tile; and at least."""
CROP_GRID, CROP_MARGIN = 5, 1.05
"""A crop is stretched to this many patches each way, and is this much larger than its box."""
CROPS_AT_ONCE = 16
CROP_TAP = 1
"""Of the backbone's tapped layers. The later ones say less about a small object's kind."""


class Picture(NamedTuple):
    image: Image.Image
    """Upright RGB, perhaps reduced."""
    size: Size
    """At full size, which is what boxes and windows refer to."""

    def crop(self, window: Window) -> Image.Image:
        if window == (0, 0, *self.size):
            return self.image
        scale = np.tile(np.divide(self.image.size, self.size), 2)
        x0, y0, x1, y1 = np.rint(np.multiply(window, scale)).tolist()
        return self.image.crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)))

    def region(self, box: Sequence[float], size: Size) -> Image.Image:
        """Return a box of the picture, resized to `size`."""
        x0, y0, x1, y1 = np.multiply(box, np.tile(np.divide(self.image.size, self.size), 2))
        x1, y1 = min(x1, self.image.width), min(y1, self.image.height)
        return self.image.resize(size, Image.Resampling.BICUBIC, (x0, y0, x1, y1), reducing_gap=2)


class View(NamedTuple):
    class_token: Floats
    candidates: Instances
    """Boxes are in the picture's pixels, and embeddings are mean patch tokens of unit length."""


@dataclass(frozen=True)
class Detector:
    """Each `begin` method returns a function that waits for the result, so that a GPU can batch."""

    model: str
    checksum: str
    backend: Backend
    precision: Precision
    channels: int
    patches: int
    close_patches: int
    """Of a second, mirrored pass over each window; 0 for none."""
    head: str
    head_checksum: str
    tuned_head: Unit | Head | None = None
    """A head that the store has tuned, which then takes the other's place."""

    @property
    def shorter_side(self) -> int:
        """The pixels that a window needs along its shorter side."""
        return round(max(20 * math.sqrt(self.patches), 14 * math.sqrt(self.close_patches)))

    def begin_view(self, picture: Picture, window: Window) -> Callable[[], View]:
        size = (window[2] - window[0], window[3] - window[1])
        grid, is_whole = grid_for(*size, self.patches), size == picture.size
        image = picture.crop(window)
        fine = _within(image, grid, FINE_PIXELS if is_whole else TILE_PIXELS)
        # A reduced tile is already of the backbone's size.
        passes = [self._backbone.request(image if fine.width > image.width else fine, *grid)]
        if self.close_patches:
            # Mirrored, so that its mistakes are not those of the first pass.
            close = grid_for(*size, self.close_patches)
            passes.append(self._backbone.request(ImageOps.mirror(image), *close))
        return lambda: self._view(fine, window, [wait() for wait in passes])

    def forward(self, image: Image.Image, rows: int, columns: int) -> BackboneOutput:
        return self._backbone.request(image, rows, columns)()

    def pass_over(self, picture: Picture, window: Window) -> BackboneOutput:
        grid = grid_for(window[2] - window[0], window[3] - window[1], self.patches)
        return self.forward(picture.crop(window), *grid)

    def training_view(
        self, picture: Picture, window: Window
    ) -> tuple[Image.Image, Floats, Instances]:
        """Return a window's pixels, its features, and its candidates in shares of its sides."""
        output = self.pass_over(picture, window)
        image = _within(picture.crop(window), output.grid, TILE_PIXELS)
        return image, output.layers, find_candidates(self.loaded_head, image, [output])

    def embed_crops(self, picture: Picture, boxes: Array) -> Floats:
        """Return (box, channel): a centre-weighted mean token of each box, seen by itself.

        The tokens under a small object mostly say where it stands, and not what it is.
        """
        middles = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
        halves = np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], 2) * CROP_MARGIN / 2, 2)
        crops = (middles + halves * [-1, -1, 1, 1]).clip(0, picture.size * 2)
        bell = np.exp(-1.5 * (CROP_MARGIN * ((2 * np.arange(CROP_GRID) + 1) / CROP_GRID - 1)) ** 2)
        pooled = np.zeros((len(boxes), self.channels))
        for at in range(0, len(boxes), CROPS_AT_ONCE):
            images = [picture.region(c, (CROP_GRID * 14,) * 2) for c in crops[at:][:CROPS_AT_ONCE]]
            tokens = self._backbone.tapped(images, CROP_GRID, CROP_GRID, CROP_TAP)
            pooled[at : at + len(images)] = np.einsum("yx,iyxc->ic", np.outer(bell, bell), tokens)
        return l2_normalise(pooled)

    @property
    def _backbone(self) -> "Backbone | TorchBackbone":
        if self.backend == "torch":
            from findling.stages.backbone.accelerated import load_torch_backbone

            return load_torch_backbone(self.model, self.checksum, self.precision)
        return load_backbone(self.model, self.checksum, self.precision)

    @functools.cached_property
    def loaded_head(self) -> Head:
        if isinstance(self.tuned_head, Unit):
            return Head.from_bytes(self.tuned_head.read(TUNED_HEAD).tobytes())
        return self.tuned_head or load_head(self.head, self.head_checksum)

    def _view(self, image: Image.Image, window: Window, passes: Sequence[BackboneOutput]) -> View:
        found = no_candidates(self.channels)
        if not is_featureless(image):
            found = find_candidates(self.loaded_head, image, passes)
        corner, sides = np.tile(window[:2], 2), np.tile(np.subtract(window[2:], window[:2]), 2)
        boxes = (corner + found.boxes * sides).astype(np.float32)
        return View(passes[0].class_token, replace(found, boxes=boxes))


def find_candidates(head: Head, image: Image.Image, passes: Sequence[BackboneOutput]) -> Instances:
    """Return what the head finds, with boxes in shares of the image's sides.

    The first pass is of the image, and any others are of its mirror image.
    """
    from findling.stages.kernels.lod.regions import cover_patches
    from findling.stages.lod.head import decoding

    proposals, *others = (decoding.decode_proposals(head.predict(each.layers)) for each in passes)
    proposals += [proposal.mirrored() for mirrored in others for proposal in mirrored]
    tokens, grid = passes[0].tokens, passes[0].grid
    fine = decoding.MaskRefiner(image, len(tokens))
    reduction = max(round(math.sqrt(math.prod(image.size) / len(tokens)) / COARSE_PIXELS), 1)
    coarse = decoding.MaskRefiner(image.reduce(reduction), len(tokens))
    boxes, confidences, masks = [], [], []
    for proposal in decoding.matrix_nms(proposals, MIN_CONFIDENCE):
        confidence = proposal.confidence * decoding.wholeness(proposal.soft_mask)
        refiner = fine if proposal.confidence > FINE_ABOVE else coarse
        refined = confidence >= MIN_CONFIDENCE and refiner.refine(proposal.soft_mask, proposal.box)
        if refined:
            boxes.append(refined.box)
            confidences.append(confidence)
            masks.append(refined.mask)
    covers = [cover_patches(mask, box, *grid) for mask, box in zip(masks, boxes, strict=True)]
    weights = np.array(covers, np.float32).reshape(len(masks), len(tokens)) ** 2
    edges, scores = np.array(boxes, np.float32).reshape(-1, 4), np.array(confidences, np.float32)
    return Instances(edges, scores, masks, l2_normalise(weights @ tokens)).best_first()


def _within(image: Image.Image, grid: tuple[int, int], pixels: int) -> Image.Image:
    """Resize an image, if need be, to have from `COARSE_PIXELS` to `pixels` across a patch."""
    across = math.sqrt(image.width * image.height / (grid[0] * grid[1]))
    if COARSE_PIXELS <= across <= pixels:
        return image
    return Image.fromarray(pixels_for(image, *grid, pixels if across > pixels else COARSE_PIXELS))


@functools.cache
def load_head(setting: str, checksum: str) -> Head:
    head = read_head(setting)
    if head.checksum != checksum:
        raise FindlingError(
            f"The instance head {setting} is not that of this run.",
            "Give every machine the same file, and the same release of findling.",
        )
    return head
