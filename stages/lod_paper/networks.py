"""The two networks, behind the few calls that the method makes of one."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.stages.backbone.runtime import Precision, load_backbone
from findling.stages.backbone.vgg import load_vgg
from findling.stages.lod_paper.affinity import STRIDE
from findling.stages.lod_paper.regions import Layer

Floats = NDArray[np.float32]


class Network(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def checksum(self) -> str: ...

    @property
    def channels(self) -> int:
        """Of a cell."""

    @property
    def summary_channels(self) -> int:
        """Of an image's summary, and of a region's embedding."""

    def layers(self, image: Image.Image) -> list[Layer]:
        """The last has a cell for every `STRIDE` pixels."""

    def summary(self, image: Image.Image) -> Floats: ...

    def embed(self, descriptors: Floats) -> Floats:
        """From (region, 7, 7, channel)."""


@dataclass(frozen=True)
class Supervised:
    """VGG16, trained on ImageNet's labels."""

    model: str
    checksum: str
    precision: Precision
    channels: int
    summary_channels: int

    least_peak: ClassVar[float] = 0.3

    def layers(self, image: Image.Image) -> list[Layer]:
        layers = load_vgg(self.model, self.checksum, self.precision).layers(image)
        return [Layer(cells, cells.sum(axis=2), self.least_peak) for cells in layers]

    def summary(self, image: Image.Image) -> Floats:
        return load_vgg(self.model, self.checksum, self.precision).summary(image)

    def embed(self, descriptors: Floats) -> Floats:
        return load_vgg(self.model, self.checksum, self.precision).fc6(descriptors)


@dataclass(frozen=True)
class SelfSupervised:
    """DINOv2, where the paper has OBoW.

    Its tokens are signed and of one length, so their sum says nothing. A cell's saliency is how
    alike its token is to the class token, and its activations are the token's positive part.
    """

    model: str
    checksum: str
    precision: Precision
    channels: int

    least_peak: ClassVar[float] = 0.5

    @property
    def summary_channels(self) -> int:
        return self.channels

    def layers(self, image: Image.Image) -> list[Layer]:
        grid = (image.height // STRIDE, image.width // STRIDE)
        sight = load_backbone(self.model, self.checksum, self.precision).forward(image, *grid)
        likeness = (sight.tokens @ sight.class_token).reshape(grid)
        cells = np.maximum(sight.tokens, 0).reshape(*grid, -1)
        return [Layer(cells, likeness - likeness.min(), self.least_peak)]

    def summary(self, image: Image.Image) -> Floats:
        return (
            load_backbone(self.model, self.checksum, self.precision)
            .forward(image, 16, 16)
            .class_token
        )

    def embed(self, descriptors: Floats) -> Floats:
        return np.asarray(descriptors.mean(axis=(1, 2)))
