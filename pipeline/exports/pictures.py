"""Reads an export's images, and encodes them so that every tool decodes them as findling did."""

import io
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

from PIL import Image

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.folder import Stems
from findling.pipeline.exports.labels import Label
from findling.pipeline.output.text import path_cell
from findling.pipeline.snapshot.objects import FoundImage
from findling.stages.decoding.images import decode, formats_like, plain_format
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.io.locations import is_url
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, KEY

T = TypeVar("T")

IMAGE_LIST, IMAGE_COLUMNS = "images.csv", ("image_id", "key", "file")
"""The table that maps each image to its file in an export."""
_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}
_LOSSY = {"JPEG", "WEBP", "AVIF", "HEIF"}
_MAX_JPEG_SIDE = 65_500
_REMOTE_THREADS, _PIXELS_PER_THREAD = 16, 4e6
# Many threads wait for storage, but only a few may each hold a full-size image.
_DECODERS = min(4, os.cpu_count() or 1)
_DECODING = threading.Semaphore(_DECODERS)

# Restart markers belong to a scan's data, and decoders pass over codes below 0xC0.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_START, _END, _SCAN, _COMMENT = b"\xff\xd8", b"\xff\xd9", b"\xff\xda", b"\xff\xfe"
_JFIF = (b"\xff\xe0", b"JFIF\0")
_COLOUR_SEGMENTS = {(b"\xff\xe2", b"ICC_P"), (b"\xff\xee", b"Adobe")}

_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"bKGD", b"pHYs", b"sBIT"}
_PNG_CHUNKS |= {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI"}
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


@dataclass(frozen=True)
class Picture:
    image: FoundImage
    labels: Sequence[Label]
    stem: str
    source: bytes
    keep_metadata: bool

    def file(self, *, only_jpeg: bool = False) -> tuple[str, bytes]:
        """Return a file name and an upright JPEG or PNG, re-encoded only if necessary."""
        with _DECODING:
            kind = plain_format(self.source)
            if kind is None or (only_jpeg and kind != "JPEG"):
                suffix, data = _encode(self._decode(), only_jpeg or self._is_lossy())
                return self.stem + suffix, data
        data = self.source if self.keep_metadata else without_metadata(self.source)
        return self.stem + _SUFFIXES[kind], data

    def crops(self, *, cut_out: bool) -> list[tuple[str, bytes]]:
        """Return (suffix, bytes) for each label. With `cut_out`, the mask is the alpha channel."""
        files, lossy = [], not cut_out and self._is_lossy()
        with _DECODING:
            picture = self._decode()
            for label in self.labels:
                crop = picture.crop(label.pixel_box)
                if cut_out:
                    crop.putalpha(Image.fromarray(label.pixels()))
                files.append(_encode(crop, lossy))
        return files

    def list_row(self, file: str) -> tuple[int, str, str]:
        return self.image.id, path_cell(self.image.key), file

    def _decode(self) -> Image.Image:
        return decode(self.source, max_pixels=self.image.width * self.image.height).image

    def _is_lossy(self) -> bool:
        return self.image.time is not None or formats_like(self.source)[0] in _LOSSY


def map_pictures(
    function: Callable[[Picture], T], dataset: Dataset, out: str, *, skip_empty: bool = False
) -> Iterator[T]:
    """Call `function` on each picture in threads, a block at a time; yield in order."""
    snapshot = dataset.results.snapshot
    stem = Stems(key for unit in snapshot.catalog for key in unit.read(KEY))

    def run(items: Sequence[tuple[FoundImage, Sequence[Label]]]) -> list[T]:
        files = snapshot.source_files([image.id for image, _ in items], timed=is_remote)
        return [
            function(Picture(image, labels, stem(image), data, dataset.keep_metadata))
            for (image, labels), data in zip(items, files, strict=True)
        ]

    images = (item for item in dataset if item[1] or not skip_empty)
    while block := list(islice(images, BLOCK_IMAGES)):
        is_remote = any(map(is_url, (out, snapshot.record.base, block[0][0].key)))
        # Small pictures on a disk keep only the interpreter busy, so threads would slow them down.
        useful = sum(image.width * image.height for image, _ in block) / _PIXELS_PER_THREAD
        threads = _REMOTE_THREADS if is_remote else min(_DECODERS, math.ceil(useful))
        step = math.ceil(len(block) / threads)
        runs = (block[start : start + step] for start in range(0, len(block), step))
        yield from chain.from_iterable(concurrently(run, runs))


def _encode(picture: Image.Image, lossy: bool) -> tuple[str, bytes]:
    file = io.BytesIO()
    if lossy and max(picture.size) <= _MAX_JPEG_SIDE:
        picture.save(file, "JPEG", quality=95, subsampling=0)
        return ".jpg", file.getvalue()
    picture.save(file, "PNG", compress_level=3)
    return ".png", file.getvalue()


def without_metadata(data: bytes) -> bytes:
    """Strip metadata, such as EXIF locations, from an upright, still JPEG or PNG, undecoded.

    Only segments known to be needed stay, because camera makers put metadata in many places.
    """
    return b"".join(_jpeg_parts(data) if data.startswith(_START) else _png_parts(data))


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    yield _START
    at, in_scan, has_pixels = len(_START), False, False
    while found := _MARKER.search(data, at):
        if in_scan:
            yield data[at : found.start()]
        marker, at = found[0], found.end()
        if marker in (_START, _END):
            if has_pixels:  # previews, depth maps and videos follow, with metadata of their own
                break
            continue
        segment = data[at : at + int.from_bytes(data[at : at + 2])]
        at += len(segment)
        in_scan = marker == _SCAN
        has_pixels |= in_scan
        kind = (marker, segment[2:7])
        is_metadata = marker == _COMMENT or 0xE0 <= marker[1] <= 0xEF
        if kind == _JFIF:  # it tells the colour model, and may end with a thumbnail
            yield marker + (16).to_bytes(2) + segment[2:14].ljust(14, b"\0")
        elif kind in _COLOUR_SEGMENTS or not is_metadata:
            yield marker + segment
    yield _END


def _png_parts(data: bytes) -> Iterator[bytes]:
    at = 8
    yield data[:at]
    while (kind := data[at + 4 : at + 8]) not in (b"IEND", b""):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if kind in _PNG_CHUNKS:
            yield data[at:end]
        at = end
    yield _PNG_END
