"""From a file's bytes to an upright 8-bit RGB image, whatever the file is called.

Transparent pixels are blended onto white, and colour profiles are ignored. `bit_depth.py` has the
rule for more than 8 bits.
"""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFile

from findling.stages.bit_depth import DeepTiff, scale_grey, scale_top_bits
from findling.storage_schemas.errors import FindlingError

# Only these are ever parsed. Pillow knows more, and some (EPS) launch other programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "JPEG2000": (".jp2", ".j2k"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_OF_JPEG = b"\xff\xd9"
_ENDINGS = {"JPEG": _END_OF_JPEG, "PNG": b"IEND\xaeB`\x82"}
_PNG_DEPTH = 24
"""The byte that gives a PNG's bits per channel."""
_HUGE_IMAGE_LOCK = threading.Lock()

Image.init()
register_heif_opener(thumbnails=False, decode_threads=1)


class NotAnImageError(FindlingError):
    """The content is empty, or of no format that findling reads."""


class UndecodableError(FindlingError):
    """The format is known, but the file is broken."""


class TooLargeError(FindlingError):
    """The header declares more pixels than allowed."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    """Upright and RGB; possibly smaller than `width` × `height`."""
    width: int
    height: int
    """Of the upright image at full size."""
    orientation: int
    """The EXIF tag that was applied; 1 if none."""
    note: str
    """Empty, or what was left out: "truncated", "first of 3 frames"."""


def decode(data: bytes, *, at_least: int | None = None, max_pixels: int = 400_000_000) -> Decoded:
    """Decode an image file; a JPEG as small as is cheap, its shorter side still `at_least`."""
    if not data:
        raise NotAnImageError("empty file")
    formats = formats_like(data)
    if not formats:
        raise NotAnImageError("not an image of a supported format")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata that we do not use
        for name in formats:  # AVIF and HEIF can begin alike
            try:
                return _decode_as(name, data, at_least, max_pixels)
            except (TooLargeError, MemoryError):
                raise
            except Exception as error:  # decoders raise almost anything on damaged input
                failure = error
    raise UndecodableError(f"damaged or unsupported {name} file") from failure


def plain_format(data: bytes) -> str | None:
    """Return "JPEG" or "PNG" if any program would show this readable file as `decode` does."""
    name = formats_like(data)[0]
    if name not in _ENDINGS or not data.endswith(_ENDINGS[name]):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        file = _open(name, data)
        if file.mode not in ("RGB", "L") or file.has_transparency_data or _is_deep(file, data):
            return None
        is_animated = name == "PNG" and getattr(file, "is_animated", False)
        return None if is_animated or _orientation(file) != 1 else name


def formats_like(data: bytes) -> list[str]:
    """Return the formats that a file beginning with `data` could have."""
    return [name for name in _FORMATS if _starts_like(name, data)]


def _starts_like(name: str, data: bytes) -> bool:
    accept = Image.OPEN[name][1]
    return accept is not None and accept(data[:16]) is True


def _open(name: str, data: bytes) -> ImageFile.ImageFile:
    """Read the header. `Image.open` would impose its own pixel limit in place of ours."""
    return Image.OPEN[name][0](io.BytesIO(data), "")


def _decode_as(name: str, data: bytes, at_least: int | None, max_pixels: int) -> Decoded:
    if name == "TIFF" and (decoded := _decode_deep_tiff(data, max_pixels)):
        return decoded
    file = _open(name, data)
    width, height = file.size
    _refuse_large(width, height, max_pixels)
    # The TIFF and HEIF readers turn the image themselves, and then forget the tag.
    applied = _orientation(file) if name == "TIFF" else file.info.get("original_orientation")
    notes = [_frames_note(name, data)] if getattr(file, "is_animated", False) else []

    with _allowing(width * height):
        file, truncated = _load(file, name, data, at_least)
    pending = _orientation(file)
    is_deep_colour = file.mode in ("RGB", "RGBA") and _is_deep(file, data)
    image = _to_rgb(scale_top_bits(file) if is_deep_colour else file)
    if truncated:
        if all(low == high for low, high in (band.getextrema() for band in image.split())):
            raise EOFError("the file ends before its first pixels")
        notes.append("truncated")
    if pending in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[pending])
    if pending >= 5:
        width, height = height, width
    image.info = {}  # or a later `exif_transpose` would turn it again
    return Decoded(image, width, height, applied or pending, ", ".join(notes))


def _decode_deep_tiff(data: bytes, max_pixels: int) -> Decoded | None:
    """Return None to leave the file to Pillow, which also makes more of a damaged one."""
    try:
        if (tiff := DeepTiff.of(data)) is None:
            return None
        _refuse_large(*tiff.size, max_pixels)
        image, tag = _to_rgb(tiff.image()), tiff.orientation
    except (TooLargeError, MemoryError):
        raise
    except Exception:
        return None
    if tag in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[tag])
    note = f"first of {tiff.frames} frames" if tiff.frames > 1 else ""
    return Decoded(image, *image.size, tag if tag in _TO_UPRIGHT else 1, note)


def _refuse_large(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLargeError(f"{width} × {height} pixels, over the limit of {max_pixels:,}")


def _is_deep(file: Image.Image, data: bytes) -> bool:
    if file.format == "PNG":
        return data[_PNG_DEPTH] > 8
    return 16 in getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


@contextmanager
def _allowing(pixels: int) -> Iterator[None]:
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


def _load(
    file: ImageFile.ImageFile, name: str, data: bytes, at_least: int | None
) -> tuple[ImageFile.ImageFile, bool]:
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
    return int(tag) if tag in _TO_UPRIGHT else 1


def _frames_note(name: str, data: bytes) -> str:
    try:
        return f"first of {getattr(_open(name, data), 'n_frames', 1)} frames"
    except Exception:  # nor does a damaged later frame
        return "first of several frames"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return scale_grey(image).convert("RGB")
    if image.has_transparency_data:
        coloured = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(coloured, mask=coloured)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")
