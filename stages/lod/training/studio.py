"""Chooses what goes into each scene."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image

from findling.stages.lod.training.photos import CELL, IGNORE_LABEL, MAX_LABELS, Photo
from findling.stages.lod.training.scenes import BICUBIC, Scene, Size
from findling.stages.lod.training.shapes import log_uniform, shape

LANDSCAPE, PORTRAIT = (25 * CELL, 19 * CELL), (19 * CELL, 25 * CELL)
KINDS = {
    **{"visited": 0.16, "mosaic": 0.08, "crowd": 0.29, "shapes": 0.1},
    **{"group": 0.21, "shelf": 0.15, "empty": 0.01},
}
ALIKE = 8
"""A crowd is drawn from this many nearest cut-outs, or else repeats one."""


class CopyPasteSampler:
    """Makes scenes from labelled photographs, of which at least one has a cut-out."""

    def __init__(self, photos: Sequence[Photo]) -> None:
        self._photos = photos
        self._homes = [photo for photo in photos for _ in photo.cut_outs]
        self._cut_outs = [cut.image for photo in photos for cut in photo.cut_outs]
        embeddings = np.stack([cut.embedding for photo in photos for cut in photo.cut_outs])
        self._alike = np.argsort(-embeddings @ embeddings.T, axis=1)[:, :ALIKE]

    def scene(self, random: Generator) -> Scene:
        size = PORTRAIT if random.random() < 0.25 else LANDSCAPE
        kind = random.choice(list(KINDS), p=list(KINDS.values()))
        if kind == "visited":
            scene = self._visited(random, size)
        elif kind == "mosaic":
            scene = self._mosaic(random, size)
        elif kind == "group":
            scene = self._group(random, size)
        elif kind == "shelf":
            scene = self._shelf(random, size)
        elif kind == "empty":
            scene = _plain_floor(random, size)
        else:
            scene = self._floor(random, size)
            for _ in range(random.choice([1, 1, 2, 3])):
                self._add_crowd(random, scene, of_shapes=kind == "shapes")
        scene.augment_photometry(random)
        return scene

    def _group(self, random: Generator, size: Size) -> Scene:
        scene, everything = self._floor(random, size), np.arange(len(self._cut_outs))
        among = self._alike[random.choice(everything)] if random.random() < 0.6 else everything
        objects = [
            self._cut_outs[i] for i in random.choice(among, random.choice([2, 2, 3, 3, 4, 5]))
        ]
        scene.add_group(random, objects, log_uniform(random, 90, 230))
        return scene

    def _shelf(self, random: Generator, size: Size) -> Scene:
        scene = (_plain_floor if random.random() < 0.4 else self._floor)(random, size)
        for _ in range(random.choice([1, 1, 2])):
            alike = self._alike[random.integers(len(self._alike))]
            objects = [self._cut_outs[i] for i in (alike[:1] if random.random() < 0.7 else alike)]
            scene.add_row(random, objects, log_uniform(random, 50, 160))
        return scene

    def _add_crowd(self, random: Generator, scene: Scene, *, of_shapes: bool) -> None:
        if of_shapes:
            objects = [shape(random, self._any_crop(random, (128, 128), 0.1).image)]
            side, most = log_uniform(random, 25, 110), 32
        else:
            alike = self._alike[random.integers(len(self._alike))]
            objects = [self._cut_outs[i] for i in (alike[:1] if random.random() < 0.35 else alike)]
            side, most = log_uniform(random, 20, 170), int(random.integers(3, 14))
        count = np.clip(random.uniform(0.05, 0.9) * scene.labels.size / side**2, 2, most)
        scene.add_crowd(random, objects, int(count), side)

    def _visited(self, random: Generator, size: Size) -> Scene:
        """A photograph, whose own object is joined by a few others."""
        host = random.integers(len(self._homes))
        scene = _crop(random, self._homes[host], size, 0.85)
        strangers = random.integers(len(self._cut_outs), size=5)
        guests = self._alike[host] if random.random() < 0.6 else strangers
        objects = [self._cut_outs[guest] for guest in guests]
        scene.add_crowd(random, objects, int(random.integers(1, 5)), log_uniform(random, 30, 170))
        return scene

    def _mosaic(self, random: Generator, size: Size) -> Scene:
        """Shrunken photographs: small objects in their own surroundings."""
        across = int(random.choice([2, 2, 3]))
        width, height = (-(-side // across) for side in size)
        image, labels = Image.new("RGB", size), Image.new("L", size)
        for index in range(across**2):
            home = self._homes[random.integers(len(self._homes))]
            tile = _crop(random, home, (width, height), 0.9)
            tile.labels[(tile.labels > 0) & (tile.labels < IGNORE_LABEL)] += index * MAX_LABELS
            corner = (index % across * width, index // across * height)
            image.paste(tile.image, corner)
            labels.paste(Image.fromarray(tile.labels), corner)
        return Scene(image, np.array(labels))

    def _floor(self, random: Generator, size: Size) -> Scene:
        if random.random() < 0.3:
            return _plain_floor(random, size)
        crops = (self._any_crop(random, size, 0.3) for _ in range(4))
        scene = min(crops, key=lambda crop: np.count_nonzero(crop.labels))
        scene.labels[scene.labels > 0] = IGNORE_LABEL
        return scene

    def _any_crop(self, random: Generator, size: Size, least: float) -> Scene:
        return _crop(random, self._photos[int(random.integers(len(self._photos)))], size, least)


def _crop(random: Generator, photo: Photo, size: Size, least: float) -> Scene:
    """Take a window of this shape, at least `least` as wide as the largest that fits."""
    frame = np.array(photo.image.size)
    sides = np.multiply(size, min(frame / size) * random.uniform(least, 0.999))
    x0, y0 = random.uniform(0, frame - sides)
    box = (x0, y0, x0 + sides[0], y0 + sides[1])
    labels = photo.labels.resize(size, Image.Resampling.NEAREST, box)
    return Scene(photo.image.resize(size, BICUBIC, box), np.array(labels))


def _plain_floor(random: Generator, size: Size) -> Scene:
    grain = int(log_uniform(random, 2, 150))
    colour = random.uniform(0, 178) + random.uniform(0, 77, 3)
    pixels = colour + random.normal(0, log_uniform(random, 0.3, 20), (grain, grain, 1))
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size, BICUBIC)
    return Scene(image, np.zeros(size[::-1], np.uint8))
