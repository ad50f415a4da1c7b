"""Edited copies of pictures, and a table of thumbnails that is held in memory."""

import io

import numpy as np
from PIL import Image, ImageEnhance

from findling.stages.duplicates.grouping import duplicate_groups
from findling.stages.ingest.reading import thumbnail
from findling.storage_schemas.schemas.common import (
    BLOCK_IMAGES,
    GEOMETRY,
    HASHES,
    STATUS,
    THUMBNAIL,
)
from findling.storage_schemas.schemas.spec import pack


def as_jpeg(image, quality=85):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def crop(image, left, top, right, bottom):
    """Cut these shares off the four sides."""
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def brighten(image, factor):
    return ImageEnhance.Brightness(image).enhance(factor)


EDITS = {
    "JPEG quality 20": lambda image: as_jpeg(image, 20),
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "30% brighter": lambda image: brighten(image, 1.3),
    "40% darker": lambda image: brighten(image, 0.6),
    "3% off each side": lambda image: crop(image, *[0.03] * 4),
    "10% off each side": lambda image: crop(image, *[0.1] * 4),
    "10% off one side": lambda image: crop(image, 0.1, 0, 0, 0),
    "cropped, halved and brightened": lambda image: brighten(
        crop(image, 0.01, 0.05, 0.04, 0.02).reduce(2), 1.15
    ),
}


class Thumbnails:
    """Stands in for the images table, in which every file was read and has its own content."""

    def __init__(self, arrays):
        count = len(arrays[THUMBNAIL])
        hashes = np.random.default_rng(0).integers(0, 2**64, (count, 2), np.uint64)
        sizes = np.ones((count, 3), np.int32)
        self.arrays = {STATUS: np.zeros(count, np.uint8), HASHES: hashes, GEOMETRY: sizes, **arrays}

    def read(self, spec):
        return self.arrays[spec]

    def scattered(self, spec, images):
        for start in range(0, len(images), BLOCK_IMAGES):
            places = slice(start, start + BLOCK_IMAGES)
            yield places, self.arrays[spec][images[places]]


def groups_of(images):
    rows = [thumbnail(image) | {GEOMETRY: np.array([*image.size, 1])} for image in images]
    return duplicate_groups(Thumbnails(pack(rows)))
