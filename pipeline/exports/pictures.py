"""Encodes an export's images and crops so that every tool decodes them as findling did."""

import io
import os
import threading
from collections.abc import Sequence

from PIL import Image

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.file_names import Stems
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.metadata import without_metadata
from findling.pipeline.snapshot.objects import FoundImage
from findling.stages.decoding.images import decode, formats_like, plain_format
from findling.storage_schemas.schemas import common as arrays

_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}
_LOSSY = {"JPEG", "WEBP", "AVIF", "HEIF"}
_MAX_JPEG_SIDE = 65_500
# Many threads wait for storage, but only a few may each hold a full-size image.
_DECODING = threading.Semaphore(min(4, os.cpu_count() or 1))


class ImageEncoder:
    def __init__(self, dataset: Dataset) -> None:
        self._snapshot = snapshot = dataset.results.snapshot
        self._keep_metadata = dataset.keep_metadata
        self.stem = Stems(key for unit in snapshot.catalog for key in unit.read(arrays.KEY))

    def file(self, image: FoundImage, *, only_jpeg: bool = False) -> tuple[str, bytes]:
        """Return a file name and an upright JPEG or PNG, re-encoded only if necessary."""
        data = self._snapshot.source_file(image.id, image.key)
        with _DECODING:
            kind = plain_format(data)
            if kind is None or (only_jpeg and kind != "JPEG"):
                picture = self._decode(image, data)
                kind = _format_for(picture, only_jpeg or formats_like(data)[0] in _LOSSY)
                data = _encode(picture, kind)
            elif not self._keep_metadata:
                data = without_metadata(data)
        return self.stem(image) + _SUFFIXES[kind], data

    def crops(
        self, image: FoundImage, labels: Sequence[Label], *, cut_out: bool
    ) -> list[tuple[str, bytes]]:
        """Return (suffix, bytes) for each label. With `cut_out`, the mask is the alpha channel."""
        if not labels:
            return []
        data, files = self._snapshot.source_file(image.id, image.key), []
        lossy = not cut_out and formats_like(data)[0] in _LOSSY
        with _DECODING:
            picture = self._decode(image, data)
            for label in labels:
                crop = picture.crop(label.pixel_box)
                if cut_out:
                    crop.putalpha(Image.fromarray(label.pixels()))
                kind = _format_for(crop, lossy)
                files.append((_SUFFIXES[kind], _encode(crop, kind)))
        return files

    @staticmethod
    def _decode(image: FoundImage, data: bytes) -> Image.Image:
        return decode(data, max_pixels=image.width * image.height).image


def _format_for(picture: Image.Image, lossy: bool) -> str:
    return "JPEG" if lossy and max(picture.size) <= _MAX_JPEG_SIDE else "PNG"


def _encode(picture: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    if kind == "JPEG":
        picture.save(file, kind, quality=95, subsampling=0)
    else:
        picture.save(file, kind, compress_level=3)
    return file.getvalue()
