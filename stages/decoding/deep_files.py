"""Reads deep files: PNG, TIFF, PNM or JPEG 2000 with more than 8 bits a channel.

Pillow keeps only the top 8 bits of colour, and refuses or garbles many TIFFs that scientists write.
"""

import contextlib
import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageFile

from findling.stages.decoding.bit_depth import Raster
from findling.stages.decoding.tiff_pages import open_tiff

_PILLOW_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946, 34925, 50000)
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHAS = (1, 2)
_GDAL_NODATA = 42113
_PNG_DEPTH, _PNG_KIND = 24, 25
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_CODESTREAM, _CODESTREAM_DEPTH = b"\xff\x4f\xff\x51", 42


@dataclass(frozen=True)
class DeepFile:
    """A deep file's header, and a function that decodes its pixels."""

    size: tuple[int, int]
    bits: int
    memory: int
    """The bytes that `read` needs, besides the file's."""
    read: Callable[[], tuple[Raster, bool]]
    """Returns the values, and whether the file is truncated."""
    orientation: int | None = None
    """The EXIF orientation, or None if it must be read with Pillow."""
    notes: tuple[str, ...] = ()


def deep_tiff(data: bytes) -> DeepFile | None:
    """Also takes the 8-bit files whose bands or compression Pillow does not know."""
    file = open_tiff(io.BytesIO(data))
    page = file.pages.first
    bands, has_alpha = page.samplesperpixel, any(kind in _ALPHAS for kind in page.extrasamples[:1])
    is_rgb = page.photometric == _RGB
    has_alpha &= is_rgb or bands == 2
    colours = min(bands - has_alpha, 3)
    suits_pillow = bands - has_alpha == (3 if is_rgb else 1) and page.dtype.kind == "u"
    suits_pillow &= page.compression in _PILLOW_COMPRESSIONS
    if not (
        isinstance(page.bitspersample, int)
        and page.bitspersample >= 8 + suits_pillow
        and page.dtype.kind in "uif"
        and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
    ):
        return None

    def read() -> tuple[Raster, bool]:
        if page.is_final:
            dtype = page.dtype.newbyteorder(file.byteorder)
            stored, truncated = _raw(data, page.dataoffsets[0], dtype, page.shaped)
        else:
            stored = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)
            truncated = False
        planes = stored[:, 0]  # plane, row, column, sample
        channels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        kind, no_data = page.dtype.kind, math.nan
        with contextlib.suppress(ValueError):
            no_data = float(str(page.tags.valueof(_GDAL_NODATA)).replace(",", "."))
        return Raster(
            channels[..., [0, 1, 0]] if colours == 2 else channels[..., : colours + has_alpha],
            full_scale=1 if kind == "f" else 2 ** (page.bitspersample - (kind == "i")) - 1,
            no_data=no_data,
            white_is_zero=page.photometric == _WHITE_IS_ZERO,
        ), truncated

    if page.is_final:
        memory = _raw_memory(data, page.dataoffsets[0], page.nbytes)
    else:  # a strip is held packed, unpacked, and once more if it has a predictor
        strip = math.prod(page.chunks) * page.dtype.itemsize
        memory = page.nbytes + max(page.databytecounts) + strip * (1 + (page.predictor != 1))
    memory += 3 * page.nbytes // 2 * (colours == 2)  # which are shown as magenta and green
    bands *= page.imagedepth
    notes = [f"first {colours} of {bands} bands"] if bands > colours + has_alpha else []
    orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
    size = page.imagewidth, page.imagelength
    return DeepFile(size, page.bitspersample, memory, read, orientation, tuple(notes))


def deep_file(file: ImageFile.ImageFile, data: bytes) -> DeepFile | None:
    """Return None if the file, which Pillow has opened, has 8 bits or is of another format."""
    if file.format == "PNG" and data[_PNG_DEPTH] > 8:
        return _png(file, data)
    if file.format == "JPEG2000" and file.mode not in ("CMYK", "P", "PA"):
        return _jpeg_2000(file, data)
    if file.format == "PPM" and file.mode in ("I", "F", "RGB"):
        return _pnm(file, data)
    return None


def _png(file: ImageFile.ImageFile, data: bytes) -> DeepFile:
    # libpng turns a transparent colour into an alpha channel.
    channels = _PNG_CHANNELS[data[_PNG_KIND]] + ("transparency" in file.info)
    shape = (file.height, file.width, channels)

    def read() -> tuple[Raster, bool]:
        values, truncated = np.zeros(shape, np.uint16), False
        try:
            imagecodecs.png_decode(data, out=values if channels > 1 else values[..., 0])
        except imagecodecs.PngError:
            if b"IEND" in data[-64:]:
                raise
            truncated = True
        return Raster(values, 65535), truncated

    return DeepFile(file.size, 16, 2 * math.prod(shape), read)


def _jpeg_2000(file: ImageFile.ImageFile, data: bytes) -> DeepFile | None:
    depth = data[data.index(_CODESTREAM) + _CODESTREAM_DEPTH]
    bits, is_signed = (depth & 0x7F) + 1, depth >> 7

    def read() -> tuple[Raster, bool]:
        values = imagecodecs.jpeg2k_decode(data, planar=False, numthreads=1)
        return Raster(np.atleast_3d(values), 2 ** (bits - is_signed) - 1), False

    memory = len(data) + 7 * file.width * file.height * len(file.getbands())
    return DeepFile(file.size, bits, memory, read, 1) if bits > 8 else None


def _pnm(file: ImageFile.ImageFile, data: bytes) -> DeepFile | None:
    offset, shape = file.tile[0].offset, (file.height, file.width, len(file.getbands()))
    last_field = float(re.sub(rb"#[^\r\n]*", b"", data[:offset]).split()[3])
    is_float, is_text = file.mode == "F", data[:2] in (b"P2", b"P3")
    if not is_float and last_field < 256:
        return None
    dtype = np.dtype(("<f4" if last_field < 0 else ">f4") if is_float else ">u2")

    def read() -> tuple[Raster, bool]:
        pixels, start = data, offset
        if is_text:
            numbers = np.fromstring(re.sub(rb"#[^\r\n]*", b"", data[offset:]), np.uint16, sep=" ")
            pixels, start = numbers.astype(dtype).tobytes(), 0
        values, truncated = _raw(pixels, start, dtype, shape)
        return Raster(values[::-1], 1) if is_float else Raster(values, last_field), truncated

    size = dtype.itemsize * math.prod(shape)
    memory = len(data) + 3 * size if is_text else _raw_memory(data, offset, size)
    return DeepFile(file.size, 32 if is_float else int(last_field).bit_length(), memory, read, 1)


def _raw(
    data: bytes, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[NDArray[Any], bool]:
    """Return a view of uncompressed values, and whether they had to be padded with zeros."""
    count = math.prod(shape)
    held = np.frombuffer(data, dtype, min(count, (len(data) - offset) // dtype.itemsize), offset)
    truncated = len(held) < count
    return (np.pad(held, (0, count - len(held))) if truncated else held).reshape(shape), truncated


def _raw_memory(data: bytes, offset: int, size: int) -> int:
    return size if offset + size > len(data) else 0
