"""The supervised (VGG16) and self-supervised (DINOv2) networks, behind one interface."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from findling.stages.backbone.runtime import Precision, load_backbone
from findling.stages.backbone.vgg import load_vgg
from findling.stages.kernels.lod_paper.pooling import STRIDE, Floats
from findling.stages.lod_paper.regions import Layer


@dataclass(frozen=True)
class Supervised:
    """VGG16, trained on ImageNet's labels."""

    model: str
    checksum: str
    precision: Precision
    channels: int
    """The number of channels in the last feature map."""
    summary_channels: int
    """The length of an image's global descriptor (its summary), and of a region's embedding."""

    min_peak: ClassVar[float] = 0.3

    def layers(self, image: Image.Image) -> list[Layer]:
        """Return the feature maps to propose boxes from. The last has a stride of 16 pixels."""
        layers = load_vgg(self.model, self.checksum, self.precision).layers(image)
        return [Layer(cells, cells.sum(axis=2), self.min_peak) for cells in layers]

    def summary(self, image: Image.Image) -> Floats:
        return load_vgg(self.model, self.checksum, self.precision).summary(image)

    def embed(self, descriptors: Floats) -> Floats:
        """Turn (region, 7, 7, channel) pooled features into (region, summary channel)."""
        return load_vgg(self.model, self.checksum, self.precision).fc6(descriptors)


@dataclass(frozen=True)
class SelfSupervised:
    """DINOv2, in place of the paper's OBoW.

    Its tokens are signed and normalised, so their sum is no measure of saliency. A patch's saliency
    is its token's dot product with the class token, and its activations are the positive part.
    """

    model: str
    checksum: str
    precision: Precision
    channels: int

    min_peak: ClassVar[float] = 0.5

    @property
    def summary_channels(self) -> int:
        return self.channels

    def layers(self, image: Image.Image) -> list[Layer]:
        grid = (image.height // STRIDE, image.width // STRIDE)
        output = load_backbone(self.model, self.checksum, self.precision).forward(image, *grid)
        similarity = (output.tokens @ output.class_token).reshape(grid)
        cells = np.maximum(output.tokens, 0).reshape(*grid, -1)
        return [Layer(cells, similarity - similarity.min(), self.min_peak)]

    def summary(self, image: Image.Image) -> Floats:
        backbone = load_backbone(self.model, self.checksum, self.precision)
        return backbone.forward(image, 16, 16).class_token

    def embed(self, descriptors: Floats) -> Floats:
        return np.asarray(descriptors.mean(axis=(1, 2)))


FeatureNetwork = Supervised | SelfSupervised
