"""Stage: run the networks once per image, for activations, a global descriptor and proposals.

Boxes are proposed here because they need relu4_3, which is too large to be worth storing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from findling.stages.backbone import runtime
from findling.stages.backbone.vgg import VGG_GRAPH_VERSION, VGG_MODEL, load_vgg, vgg_widths
from findling.stages.backbone.weights import DEFAULT_MODEL, Model, find_weights
from findling.stages.decoding.blank import is_blank
from findling.stages.kernels.lod_paper.regions import STRIDE
from findling.stages.lod_paper.affinity import Regions, seen_boxes
from findling.stages.lod_paper.regions import Layer, propose
from findling.stages.protocol import Array, Arrays, Stage, StageContext, Table, TaskOutput
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.common import BACKBONE, CELL_COUNT, IMAGE_ARRAYS
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.spec import Floats

SUMMARY_LEVELS = 6


@dataclass(frozen=True)
class _Network:
    model: str
    checksum: str
    precision: runtime.Precision
    channels: int
    """The number of channels in the last feature map."""
    summary_channels: int
    """The length of an image's global descriptor (its summary), and of a region's embedding."""


class Supervised(_Network):
    """VGG16, trained on ImageNet's labels."""

    def layers(self, image: Image.Image) -> list[Layer]:
        """Return the feature maps to propose boxes from. The last has a stride of 16 pixels."""
        layers = load_vgg(self.model, self.checksum, self.precision).layers(image)
        return [Layer(cells, cells.sum(axis=2), min_peak=0.3) for cells in layers]

    def summary(self, image: Image.Image) -> Floats:
        return load_vgg(self.model, self.checksum, self.precision).summary(image)

    def embed(self, descriptors: Floats) -> Floats:
        """Turn (region, 7, 7, channel) pooled features into (region, summary channel)."""
        return load_vgg(self.model, self.checksum, self.precision).fc6(descriptors)


class SelfSupervised(_Network):
    """DINOv2, in place of the paper's OBoW.

    Its tokens are signed and normalised, so their sum is no measure of saliency. A patch's saliency
    is its token's dot product with the class token, and its activations are the positive part.
    """

    def layers(self, image: Image.Image) -> list[Layer]:
        grid = (image.height // STRIDE, image.width // STRIDE)
        output = runtime.load_backbone(self.model, self.checksum, self.precision).forward(
            image, *grid
        )
        similarity = (output.tokens @ output.class_token).reshape(grid)
        cells = np.maximum(output.tokens, 0).reshape(*grid, -1)
        return [Layer(cells, similarity - similarity.min(), min_peak=0.5)]

    def summary(self, image: Image.Image) -> Floats:
        backbone = runtime.load_backbone(self.model, self.checksum, self.precision)
        return backbone.forward(image, 16, 16).class_token

    def embed(self, descriptors: Floats) -> Floats:
        return np.asarray(descriptors.mean(axis=(1, 2)))


FeatureNetwork = Supervised | SelfSupervised


class PaperFeatures(Stage):
    """Read each image, keep a network's activations, and propose boxes around their peaks."""

    name = "features"
    version = 1
    inputs = ("catalog",)
    reads_images = True
    outputs = (
        BACKBONE,
        *IMAGE_ARRAYS,
        stored.SEEN_SIZE,
        CELL_COUNT,
        stored.ACTIVATIONS,
        stored.SALIENCY,
        stored.SUMMARY,
        stored.FOUND_COUNT,
        stored.FOUND_BOX,
        stored.FOUND_GROUP,
    )

    network: Annotated[
        Literal["supervised", "self-supervised"],
        Field(description="For descriptors and neighbours: supervised, or self-supervised."),
    ] = "supervised"
    proposal_network: Annotated[
        Literal["same", "supervised", "self-supervised"],
        Field(description="For proposals: the same, or one of those two."),
    ] = "same"
    supervised_model: Annotated[
        Model, Field(description="VGG16: a Hugging Face name, or a folder.")
    ] = VGG_MODEL
    self_supervised_model: Annotated[Model, Field(description="DINOv2, likewise.")] = DEFAULT_MODEL
    precision: Annotated[runtime.Precision, Field(description="int8, or the slower float32.")] = (
        "int8"
    )
    longest_side: Annotated[
        int, Field(ge=64, le=1024, description="Larger images are reduced to this many pixels.")
    ] = 1024

    @cached_property
    def networks(self) -> tuple[FeatureNetwork, FeatureNetwork]:
        """The descriptor network and the proposal network. Only their weights need to exist."""
        network = self._network(self.network)
        is_same = self.proposal_network in ("same", self.network)
        return network, network if is_same else self._network(self.proposal_network)

    def _network(self, kind: str) -> FeatureNetwork:
        if kind == "supervised":
            weights = find_weights(self.supervised_model, "features.supervised_model")
            widths = vgg_widths(weights)
            return Supervised(self.supervised_model, weights.checksum, self.precision, *widths)
        model = self.self_supervised_model
        weights = find_weights(model, "features.self_supervised_model")
        runtime.check_supported(weights)
        channels = weights.config["hidden_size"]
        return SelfSupervised(model, weights.checksum, self.precision, channels, channels)

    def identity(self) -> Mapping[str, object]:
        return {
            "networks": [network.checksum for network in self.networks],
            "precision": self.precision,
            "longest_side": self.longest_side,
            "backend": f"onnx-{runtime.GRAPH_VERSION}-{VGG_GRAPH_VERSION}",
        }

    def run(self, ctx: StageContext) -> Table:
        checksums = np.array([network.checksum for network in self.networks])
        ctx.put("backbone", [TaskOutput({BACKBONE: checksums})])
        return ctx.map_images(self)

    @property
    def shorter_side(self) -> int:
        return self.longest_side

    def seen(self, image: Image.Image, full_size: tuple[int, int]) -> Image.Image:
        scale = min(self.longest_side / max(full_size), 1)
        width, height = (max(round(side * scale), STRIDE) for side in full_size)
        return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)

    def extract(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        if is_blank(image):
            return self.blank()
        network, proposing = self.networks
        seen = self.seen(image, full_size)
        layers = network.layers(seen)
        proposal_layers = layers if proposing == network else proposing.layers(seen)
        boxes, groups = propose(proposal_layers, *seen.size)
        saliency = proposal_layers[-1].saliency.ravel()
        summary = l2_normalise(network.summary(image))
        return {
            stored.SEEN_SIZE: np.array(seen.size),
            stored.ACTIVATIONS: layers[-1].cells.reshape(len(saliency), -1),
            stored.SALIENCY: saliency / (saliency.max() or 1),
            stored.SUMMARY: quantise(summary, SUMMARY_LEVELS),
            stored.FOUND_BOX: boxes,
            stored.FOUND_GROUP: groups,
        }

    def blank(self) -> Arrays:
        return {
            stored.SEEN_SIZE: np.zeros(2, np.int32),
            stored.ACTIVATIONS: np.zeros((0, self.networks[0].channels), np.float32),
            stored.SALIENCY: np.zeros(0, np.float16),
            stored.SUMMARY: np.zeros(self.networks[0].summary_channels, np.int8),
            stored.FOUND_BOX: np.zeros((0, 4), np.uint16),
            stored.FOUND_GROUP: np.zeros(0, np.int32),
        }

    def embed_query(self, picture: Image.Image, box: Sequence[float], checksum: str) -> Array:
        """Return a box's (1, channel) embedding, as for the objects of the weights `checksum`."""
        network = self.networks[0]
        if not find_weights(network.model).are_called(checksum):
            raise FindlingError("The network's weights have changed.", "Run `findling resume`.")
        if is_blank(picture):
            return np.zeros((1, network.summary_channels))
        seen = self.seen(picture, picture.size)
        boxes = seen_boxes(np.array([box]), np.array(picture.size), np.array(seen.size))
        regions = Regions(network.layers(seen)[-1].cells, boxes)
        return network.embed(regions.with_margins().descriptors())
