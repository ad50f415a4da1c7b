"""DINOv2's preprocessing and output, shared by the ONNX Runtime and PyTorch backbones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Bytes, Floats

PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
PIXEL_SPREAD = np.array([0.229, 0.224, 0.225], np.float32) * 255
TAPS = 4


def tapped_layers(depth: int) -> tuple[int, ...]:
    """Return the layers whose normalised inputs are kept beside the final output.

    The output says what a patch shows. These layers also help to separate two similar objects.
    """
    return depth // 2, 3 * depth // 4, depth - 1


def pixels_for(image: Image.Image, rows: int, columns: int, side: int) -> Bytes:
    size = (columns * side, rows * side)
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))


@dataclass(frozen=True)
class BackboneOutput:
    """The network's features for one image."""

    class_token: Floats
    """(channel,), L2-normalised."""
    layers: Floats
    """(row, column, TAPS × channel): each patch's tapped layers, then its final output."""

    @classmethod
    def of(cls, output: Floats, rows: int, columns: int) -> "BackboneOutput":
        """Split an output of (token, TAPS × channel): class token first, and patches last."""
        class_token = l2_normalise(output[0, -output.shape[1] // TAPS :])
        return cls(class_token, output[-rows * columns :].reshape(rows, columns, -1))

    @property
    def grid(self) -> tuple[int, int]:
        return self.layers.shape[0], self.layers.shape[1]

    @cached_property
    def tokens(self) -> Floats:
        """The final layer's patch tokens, (patch, channel), L2-normalised."""
        channels = len(self.class_token)
        return l2_normalise(self.layers[..., -channels:]).reshape(-1, channels)
