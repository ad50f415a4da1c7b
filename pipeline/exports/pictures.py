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
                picture = decode(data, max_pixels=image.width * image.height).image
                kind, data = _encode(picture, only_jpeg or formats_like(data)[0] in _LOSSY)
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
            picture = decode(data, max_pixels=image.width * image.height).image
            for label in labels:
                crop = picture.crop(label.pixel_box)
                if cut_out:
                    crop.putalpha(Image.fromarray(label.pixels()))
                files.append(_encode(crop, lossy))
        return [(_SUFFIXES[kind], data) for kind, data in files]


def _encode(picture: Image.Image, lossy: bool) -> tuple[str, bytes]:
    file = io.BytesIO()
    if lossy and max(picture.size) <= _MAX_JPEG_SIDE:
        picture.save(file, "JPEG", quality=95, subsampling=0)
        return "JPEG", file.getvalue()
    picture.save(file, "PNG", compress_level=3)
    return "PNG", file.getvalue()
