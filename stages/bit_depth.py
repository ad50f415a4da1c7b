"""Images of more than 8 bits a channel, integer or float, brought down to 8.

The scale is linear, and the same for every channel. Black is 0, or the least value if that is
negative. White is the smallest 2ᵏ − 1 above it that holds the greatest value; where the values span
less than 1, the smallest power of two. So 0..1 floats, 12-bit camera data and 16-bit scans all fill
the range, and nothing is clipped. NaN is black.
"""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

MOST_CHANNELS = 16
_BAND_ROWS = 256
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHAS = (1, 2)


def to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    finite = np.isfinite(values) if values.dtype.kind == "f" else True
    black = float(values.min(initial=0, where=finite))
    spread = float(values.max(initial=0, where=finite)) - black
    if 0 < spread < 1:
        span = 2.0 ** math.ceil(math.log2(spread))
    else:
        span = 2.0 ** max(1, math.ceil(math.log2(spread + 1))) - 1
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _BAND_ROWS):  # a whole image in float64 could fill the memory
        band = (values[top : top + _BAND_ROWS].astype(np.float64) - black) * (255 / span)
        scaled[top : top + _BAND_ROWS] = np.rint(np.nan_to_num(band, posinf=255, neginf=0))
    return scaled


def scale_grey(image: Image.Image) -> Image.Image:
    """Take one of Pillow's modes "F", "I" or "I;16" to "L"."""
    values = np.asarray(image)
    scaled = to_8_bits(values)
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        scaled = 255 - scaled
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def scale_top_bits(image: Image.Image) -> Image.Image:
    """Finish the work on deep colour, of which Pillow has kept the top 8 bits."""
    scaled = Image.fromarray(to_8_bits(np.asarray(image)[..., :3]))
    if image.has_transparency_data:
        scaled.putalpha(image.convert("RGBA").getchannel("A"))
    return scaled


@dataclass(frozen=True)
class DeepTiff:
    """A TIFF for tifffile to read: Pillow refuses or garbles many that scientists write."""

    page: Any
    frames: int

    @classmethod
    def of(cls, data: bytes) -> "DeepTiff | None":
        """Read the header. Return None if the image is shallow, or packed in a way it lacks."""
        import tifffile

        file = tifffile.TiffFile(io.BytesIO(data))
        page = file.pages.first
        suits = (
            page.bitspersample in (16, 32, 64)
            and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
            and page.samplesperpixel * page.imagedepth <= MOST_CHANNELS
            and page.compression in tifffile.TIFF.DECOMPRESSORS
            and page.predictor in tifffile.TIFF.UNPREDICTORS
        )
        return cls(page, len(file.pages)) if suits else None

    @property
    def size(self) -> tuple[int, int]:
        return self.page.imagewidth, self.page.imagelength

    @property
    def orientation(self) -> int:
        return int(self.page.tags.valueof(ExifTags.Base.Orientation, 1))

    def image(self) -> Image.Image:
        """Return the image as stored, in 8 bits, with its alpha. Further channels are left out."""
        planes = self.page.asarray(squeeze=False, maxworkers=1)[:, 0]  # plane, row, column, sample
        channels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        colours = 3 if self.page.photometric == _RGB else 1
        scaled = to_8_bits(channels[..., :colours])
        if self.page.photometric == _WHITE_IS_ZERO:
            scaled = 255 - scaled
        image = Image.fromarray(scaled if colours == 3 else scaled[..., 0])
        if any(kind in _ALPHAS for kind in self.page.extrasamples[:1]):
            image.putalpha(Image.fromarray(to_8_bits(channels[..., colours])))
        return image
