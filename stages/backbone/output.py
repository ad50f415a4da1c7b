"""What goes into DINOv2 and what comes out, whichever library runs it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.storage_schemas.schemas.encodings import l2_normalise

PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
PIXEL_SPREAD = np.array([0.229, 0.224, 0.225], np.float32) * 255
TAPS = 4


def tapped_layers(depth: int) -> tuple[int, ...]:
    """The layers whose normalised inputs are kept beside the output.

    The output says what a cell shows; these also say which of two alike objects it belongs to.
    """
    return depth // 2, 3 * depth // 4, depth - 1


def pixels_for(image: Image.Image, rows: int, columns: int, side: int) -> NDArray[np.uint8]:
    size = (columns * side, rows * side)
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))


@dataclass(frozen=True)
class BackboneOutput:
    """What the network made of one picture."""

    class_token: NDArray[np.float32]
    """Of unit length."""
    layers: NDArray[np.float32]
    """(row, column, channel): the tapped layers side by side, and lastly the output."""

    @classmethod
    def of(cls, output: NDArray[np.float32], rows: int, columns: int) -> "BackboneOutput":
        """`output` is (token, channel), from the class token to the cells."""
        class_token = l2_normalise(output[0, -output.shape[1] // TAPS :])
        return cls(class_token, output[-rows * columns :].reshape(rows, columns, -1))

    @property
    def grid(self) -> tuple[int, int]:
        return self.layers.shape[0], self.layers.shape[1]

    @cached_property
    def tokens(self) -> NDArray[np.float32]:
        """(cell, channel), of unit length."""
        channels = len(self.class_token)
        return l2_normalise(self.layers[..., -channels:]).reshape(-1, channels)
