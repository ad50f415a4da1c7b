"""Decodes a file's bytes into an upright 8-bit RGB image. The content decides the format.

Transparent pixels are blended onto white, and colour profiles are ignored. `bit_depth.py` has the
rule for more than 8 bits a channel.
"""

import io
import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from PIL import ExifTags, Image, PngImagePlugin
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from findling.stages.decoding.deep_files import DeepFile, deep_file, deep_tiff
from findling.stages.decoding.flattening import TO_UPRIGHT, Tiles
from findling.stages.decoding.tiff_pages import open_tiff, own_pages, page_file
from findling.storage_schemas.errors import FindlingError

# Only these are ever parsed. Pillow knows more, and some (EPS) launch other programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff", ".btf", ".tf8"),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "JPEG2000": (".jp2", ".j2k"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)

_END_OF_JPEG = b"\xff\xd9"
_ENDINGS = {"JPEG": _END_OF_JPEG, "PNG": b"IEND\xaeB`\x82"}
_PNG_METADATA = {"exif", "xmp", "Raw profile type exif"}
_HEVC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_MAX_MEMORY = 900_000_000
"""The bytes that a file and its decoding may use. A higher pixel limit raises it in step."""
_STRETCH_MEMORY = 90_000_000
_USUAL_MAX_PIXELS = 120_000_000
_HALVED_PIXELS = 32_000_000
"""A deep image with more pixels is decoded at half size, if `at_least` allows."""
_HUGE_IMAGE_LOCK = threading.Lock()
_DECODER_GAP = re.compile(r"cannot handle|unsupported|too large|too much|unknown pixel mode", re.I)

Image.init()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of XMP
# glibc keeps freed blocks of up to 32 MB, so one huge image would stay on beside the next.
Image.core.set_block_size(1 << 26)  # type: ignore[attr-defined]


class NotAnImageError(FindlingError):
    """The content is empty, or of no format that findling reads."""


class UndecodableError(FindlingError):
    """The format is known, but the file is broken."""


class MissingDecoderError(UndecodableError):
    """The file may well be sound, but it needs an extra that is not installed."""


class TooLargeError(FindlingError):
    """The header declares more pixels than allowed, or more than there is memory to decode."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    """Upright and RGB; possibly smaller than `width` × `height`."""
    width: int
    height: int
    """`width` and `height` are those of the upright image at full size."""
    orientation: int
    """The EXIF tag that was applied; 1 if none."""
    note: str
    """Empty, or such as "truncated", "first of 3 frames", "16-bit values stretched from 1 to 9"."""


@contextmanager
def _quiet() -> Iterator[None]:
    """Ignore Pillow's warnings, which are about metadata that we do not use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@_quiet()
def decode(data: bytes, *, at_least: int | None = None, max_pixels: int = 400_000_000) -> Decoded:
    """Decode an image file, at a reduced size if its shorter side stays `at_least` pixels.

    With `at_least`, as in a run, a file that would exceed a worker's memory is refused.
    """
    if not (formats := formats_like(data)):
        raise NotAnImageError("not an image of a supported format" if data else "empty file")
    try:
        if deep := _deep(formats[0], data):
            return _decode_deep(deep, formats[0], data, at_least, max_pixels)
        return _decode_8_bits(formats[0], data, at_least, max_pixels)
    except (TooLargeError, MissingDecoderError, MemoryError):
        raise
    except Exception as error:  # decoders raise almost anything on damaged input
        if _DECODER_GAP.search(str(error)):
            raise UndecodableError(f"unsupported kind of {formats[0]} file: {error}") from error
        raise UndecodableError(f"damaged or unsupported {formats[0]} file") from error


@_quiet()
def is_deep(data: bytes) -> bool:
    """Tell from its header whether `decode` stretches a file's values."""
    return any(_deep(name, data) for name in formats_like(data))


@_quiet()
def plain_format(data: bytes) -> str | None:
    """Return "JPEG" or "PNG" if any program would show this readable file as `decode` does."""
    name = formats_like(data)[0]
    if name not in _ENDINGS or not data.endswith(_ENDINGS[name]):
        return None
    file = _open(name, data)
    if file.mode not in ("RGB", "L") or file.has_transparency_data or _deep(name, data):
        return None
    is_animated = name == "PNG" and getattr(file, "is_animated", False)
    return None if is_animated or _orientation(file) != 1 else name


def formats_like(data: bytes) -> list[str]:
    """Return the formats that a file beginning with `data` could have."""
    # HEIC can begin as video and AVIF do, but its first box declares HEVC pictures.
    end = min(int.from_bytes(data[:4]), 256)
    brands = {data[start : start + 4] for start in (8, *range(16, end, 4))}
    if data[4:8] == b"ftyp" and data[8:11] != b"avi" and brands & _HEVC_BRANDS:
        return ["HEIF"]
    tests = {name: Image.OPEN[name][1] for name in _FORMATS if name != "HEIF"}
    return [name for name, accepts in tests.items() if accepts and accepts(data[:16]) is True]


def _open(name: str, data: bytes) -> ImageFile:
    """Read the header. `Image.open` would impose its own pixel limit in place of ours."""
    if data.startswith(b"MM\0+"):  # Pillow misreads a big-endian BigTIFF
        data = page_file(open_tiff(io.BytesIO(data)).pages.first)
    if name != "HEIF":
        return Image.OPEN[name][0](io.BytesIO(data), "")
    try:
        import pillow_heif  # not registered with Pillow, which would offer it any file
    except ImportError as error:
        raise MissingDecoderError("HEIC needs a decoder: pip install 'findling[heic]'") from error
    pillow_heif.options.THUMBNAILS, pillow_heif.options.DECODE_THREADS = False, 1
    return pillow_heif.HeifImageFile(io.BytesIO(data), "")


def _deep(name: str, data: bytes) -> DeepFile | None:
    try:
        if name == "TIFF":
            return deep_tiff(data)
        return deep_file(_open(name, data), data) if name in ("PNG", "JPEG2000", "PPM") else None
    except Exception:  # Pillow may make more of a damaged header
        return None


def _decode_8_bits(name: str, data: bytes, at_least: int | None, max_pixels: int) -> Decoded:
    file = _open(name, data)
    width, height = file.size
    _check_pixels(width, height, max_pixels)
    if file.mode == "F" or file.mode.startswith("I"):
        raise ValueError("a deep image whose header is damaged; converting would clip it")
    if at_least is not None:
        _check_memory(file.size, len(data) + _peak_memory(file, data, at_least), max_pixels)
    # The TIFF and HEIF readers turn the image themselves, and then forget the tag.
    applied = _orientation(file) if name == "TIFF" else file.info.get("original_orientation")
    notes = _frames_notes(name, data) if getattr(file, "is_animated", False) else []

    with _pillow_pixel_limit(width * height):
        file, truncated = _load(file, name, data, at_least)
        pending = _orientation(file)
        image: Image.Image = file
        if file.mode != "RGB" or file.has_transparency_data or pending != 1:
            tiles = Tiles(file.size, file.crop)
            file.close()
            del file, image  # some readers keep a copy of their own
            image = tiles.upright(pending)
    if truncated:
        notes.append(_truncation_note(image))
    if pending >= 5:
        width, height = height, width
    image.info = {}  # or a later `exif_transpose` would turn it again
    return Decoded(image, width, height, applied or pending, ", ".join(notes))


def _decode_deep(
    deep: DeepFile, name: str, data: bytes, at_least: int | None, max_pixels: int
) -> Decoded:
    width, height = deep.size
    _check_pixels(width, height, max_pixels)
    step = 1
    if at_least is not None:
        step += width * height > _HALVED_PIXELS and min(deep.size) >= 2 * at_least
        memory = max(deep.memory + _STRETCH_MEMORY, 4 * width * height // step**2)
        _check_memory(deep.size, len(data) + memory, max_pixels)
    notes, tag = [*_frames_notes(name, data), *deep.notes], deep.orientation
    if tag is None:
        with _open(name, data) as file:
            # To look for EXIF behind the pixels, Pillow decodes them.
            tag = _orientation(file) if b"eXIf" in data or file.info.keys() & _PNG_METADATA else 1
        del file
    tag = tag if tag in TO_UPRIGHT else 1

    raster, truncated = deep.read()
    raster = replace(raster, values=raster.values[::step, ::step])
    black, *_, white = raster.stretch.values
    tiles = Tiles((raster.values.shape[1], raster.values.shape[0]), raster.part)
    del raster
    image = tiles.upright(tag)
    if truncated:
        notes.append(_truncation_note(image))
    if (deep.bits, black, white) != (8, 0, 255):
        notes.append(f"{deep.bits}-bit values stretched from {black:g} to {white:g}")
    if tag >= 5:
        width, height = height, width
    return Decoded(image, width, height, tag, ", ".join(notes))


def _truncation_note(image: Image.Image) -> str:
    if image.getcolors(1):
        raise EOFError("the file ends before its first pixels")
    return "truncated"


def _check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLargeError(f"{width} × {height} pixels, over the limit of {max_pixels:,}")


def _check_memory(size: tuple[int, int], memory: float, max_pixels: int) -> None:
    memory += 8 * max(size)  # Pillow keeps a pointer to each row
    allowed = _MAX_MEMORY * max(1, max_pixels / _USUAL_MAX_PIXELS)
    if memory > allowed:
        enough = math.ceil(memory / _MAX_MEMORY * _USUAL_MAX_PIXELS / 1e7) * 10**7
        raise TooLargeError(
            f"{size[0]} × {size[1]} pixels of this kind take {memory / 1e9:.2f} GB to decode; "
            f"with that much to spare in each worker, raise the limit to {enough}"
        )


def _peak_memory(file: ImageFile, data: bytes, at_least: int) -> float:
    """Estimate the bytes that decoding takes at its peak, besides the file's, erring high."""
    pixels, bands = file.width * file.height, len(file.getbands())
    stored = pixels * (4 if bands > 1 else 1)
    if isinstance(file, JpegImageFile):
        shrunk = next((scale for scale in (8, 4, 2) if min(file.size) >= scale * at_least), 1)
        samples = [across * down for _, across, down, _ in file.layer]
        coefficients = 2 * pixels * sum(samples) / max(samples) * ("progressive" in file.info)
        return coefficients + 4 * pixels / shrunk**2
    if isinstance(file, TiffImageFile):
        tags, tag = file.tag_v2, ExifTags.Base
        rows = min(tags.get(tag.RowsPerStrip, pixels), tags[tag.ImageLength])
        strip = tags.get(tag.TileWidth, tags[tag.ImageWidth]) * tags.get(tag.TileLength, rows)
        buffer = strip * (4 if bands > 1 else 1) if file.use_load_libtiff else 0
        return max(4 * pixels, stored + max(buffer, stored * (_orientation(file) != 1)))
    is_from_phone = (bands, file.info.get("bit_depth"), file.info.get("chroma")) == (3, 8, 420)
    per_pixel = {"WEBP": 16, "AVIF": 2 + 4 * bands, "JPEG2000": 4 + 5 * bands, "GIF": 5.0}
    per_pixel["HEIF"] = 7.5 if is_from_phone else 16
    if file.format and file.format in per_pixel:
        return len(data) + per_pixel[file.format] * pixels
    # The first frame of an animation can come with the background that will replace it.
    is_animated = isinstance(file, PngImagePlugin.PngImageFile) and file.is_animated
    return max(4 * pixels, stored * (2 if is_animated else 1))


@contextmanager
def _pillow_pixel_limit(pixels: int) -> Iterator[None]:
    """Lift Pillow's process-wide pixel limit, only for as long as one huge image needs it."""
    limit = Image.MAX_IMAGE_PIXELS
    if limit is None or pixels <= limit:
        yield
        return
    with _HUGE_IMAGE_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pixels
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _load(file: ImageFile, name: str, data: bytes, at_least: int | None) -> tuple[ImageFile, bool]:
    """Decode the pixels, or as many as there are. Also return whether some were missing."""
    wanted = None if at_least is None else (at_least, at_least)
    if name == "JPEG":
        file.draft(None, wanted)
    try:
        file.load()
    except OSError as error:
        if "truncated" not in str(error).lower():
            raise
        if name == "JPEG":  # a progressive one shows nothing until it meets its end marker
            file = _open(name, data + _END_OF_JPEG)
            file.draft(None, wanted)
            file.load()
        else:
            file.tile = []  # nothing left to read: keep the rows that were decoded
        return file, True
    return file, False


def _orientation(image: Image.Image) -> int:
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata does not spoil the pixels
        return 1
    return int(tag) if tag in TO_UPRIGHT else 1


def _frames_notes(name: str, data: bytes) -> list[str]:
    try:
        if name == "TIFF":
            frames = sum(1 for _ in own_pages(open_tiff(io.BytesIO(data))))
        else:
            frames = getattr(_open(name, data), "n_frames", 1)
    except Exception:  # a damaged later frame does not spoil the first
        return ["first of several frames"]
    return [f"first of {frames} frames"] if frames > 1 else []
