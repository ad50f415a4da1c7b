"""Chooses what goes into each copy-paste scene, for a head that is learnt from scratch."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import ndimage

from findling.stages.lod.tiles import Size
from findling.stages.lod.training.examples import IGNORE_LABEL, PATCH
from findling.stages.lod.training.scenes import (
    BICUBIC,
    LabelledImage,
    Scene,
    log_uniform,
    mosaic,
    random_crop,
)

LANDSCAPE, PORTRAIT = (25 * PATCH, 19 * PATCH), (19 * PATCH, 25 * PATCH)
KINDS = {
    **{"visited": 0.16, "mosaic": 0.08, "crowd": 0.29, "shapes": 0.1},
    **{"group": 0.21, "shelf": 0.15, "empty": 0.01},
}
ALIKE = 8
"""A crowd is drawn from this many nearest cut-outs, or else repeats one."""

SIDE = 128


class CopyPasteSampler:
    """Makes scenes from labelled photographs, of which at least one has a cut-out."""

    def __init__(self, photos: Sequence[LabelledImage]) -> None:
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
            scene = mosaic(random, self._homes, size, int(random.choice([2, 2, 3])), 0.9)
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
        scene.augment_colours(random)
        return scene

    def _group(self, random: Generator, size: Size) -> Scene:
        scene, everything = self._floor(random, size), np.arange(len(self._cut_outs))
        among = self._alike[random.choice(everything)] if random.random() < 0.6 else everything
        chosen = random.choice(among, random.choice([2, 2, 3, 3, 4, 5]))
        scene.add_group(random, [self._cut_outs[i] for i in chosen], log_uniform(random, 90, 230))
        return scene

    def _shelf(self, random: Generator, size: Size) -> Scene:
        scene = (_plain_floor if random.random() < 0.4 else self._floor)(random, size)
        for _ in range(random.choice([1, 1, 2])):
            scene.add_row(random, self._some_alike(random, 0.7), log_uniform(random, 50, 160))
        return scene

    def _add_crowd(self, random: Generator, scene: Scene, *, of_shapes: bool) -> None:
        if of_shapes:
            objects = [shape(random, random_crop(random, self._photos, (128, 128), 0.1).image)]
            side, most = log_uniform(random, 25, 110), 32
        else:
            objects = self._some_alike(random, 0.35)
            side, most = log_uniform(random, 20, 170), int(random.integers(3, 14))
        count = np.clip(random.uniform(0.05, 0.9) * scene.labels.size / side**2, 2, most)
        scene.add_crowd(random, objects, int(count), side)

    def _some_alike(self, random: Generator, chance_of_one: float) -> list[Image.Image]:
        alike = self._alike[random.integers(len(self._alike))]
        return [self._cut_outs[i] for i in alike[: 1 if random.random() < chance_of_one else None]]

    def _visited(self, random: Generator, size: Size) -> Scene:
        """A photograph, whose own object is joined by a few others."""
        host = random.integers(len(self._homes))
        scene = random_crop(random, [self._homes[host]], size, 0.85)
        strangers = random.integers(len(self._cut_outs), size=5)
        guests = self._alike[host] if random.random() < 0.6 else strangers
        objects = [self._cut_outs[guest] for guest in guests]
        scene.add_crowd(random, objects, int(random.integers(1, 5)), log_uniform(random, 30, 170))
        return scene

    def _floor(self, random: Generator, size: Size) -> Scene:
        if random.random() < 0.3:
            return _plain_floor(random, size)
        crops = (random_crop(random, self._photos, size, 0.3) for _ in range(4))
        scene = min(crops, key=lambda crop: np.count_nonzero(crop.labels))
        scene.labels[scene.labels > 0] = IGNORE_LABEL
        return scene


def _plain_floor(random: Generator, size: Size) -> Scene:
    grain = int(log_uniform(random, 2, 150))
    colour = random.uniform(0, 178) + random.uniform(0, 77, 3)
    pixels = colour + random.normal(0, log_uniform(random, 0.3, 20), (grain, grain, 1))
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size, BICUBIC)
    return Scene(image, np.zeros(size[::-1], np.uint8))


def shape(random: Generator, texture: Image.Image) -> Image.Image:
    """Return a shaded, dented ellipse or rounded box, filled with some of `texture`, as RGBA.

    By these the head also knows cells, pills, fruit and boxes on a shelf.
    """
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    points /= np.linalg.norm(points, random.choice([2, 2, 2, 3, 8]), axis=1, keepdims=True)
    dents = sum(
        random.normal(0, 0.06 / waves) * np.cos(waves * angles + random.uniform(0, 2 * np.pi))
        for waves in range(2, 6)
    )
    points *= np.reshape(1 + dents * random.uniform(0, 3), (-1, 1))
    points[:, 0] *= random.choice([1, log_uniform(random, 0.3, 1)])
    points = (points - points.min(axis=0)) * SIDE / np.ptp(points, axis=0).max()
    width, height = (int(side) + 1 for side in points.max(axis=0))
    alpha = Image.new("L", (width, height))
    ImageDraw.Draw(alpha).polygon(points.ravel().tolist(), 255)

    depth = ndimage.distance_transform_edt(np.pad(np.asarray(alpha), 1))[1:-1, 1:-1]
    relief = (depth / depth.max()) ** log_uniform(random, 0.3, 2) - 0.6
    share = random.random() ** 2
    colours = share * np.asarray(texture.resize(alpha.size))
    colours += (1 - share) * random.uniform(30, 240, 3)
    colours *= 1 + random.uniform(-0.2, 0.35) * relief[..., None]
    image = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    image.putalpha(alpha)
    return image
