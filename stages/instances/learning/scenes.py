"""Made-up scenes in which every object is known, though alike objects touch and hide each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from findling.stages.instances.learning.photos import CELL, MOST_LABELS, UNSURE, Photo
from findling.stages.instances.learning.shapes import log_uniform, shape

Size = tuple[int, int]

LANDSCAPE, PORTRAIT = (25 * CELL, 19 * CELL), (19 * CELL, 25 * CELL)
KINDS = {"visited": 0.22, "mosaic": 0.1, "crowd": 0.51, "shapes": 0.15, "empty": 0.02}
ALIKE = 8
"""A crowd is drawn from this many nearest cut-outs, or else repeats one."""
MOST_HIDDEN = 0.3
BICUBIC = Image.Resampling.BICUBIC


@dataclass
class Scene:
    image: Image.Image
    labels: NDArray[np.uint8]
    last_label: int = MOST_LABELS

    def add_crowd(
        self, random: Generator, objects: Sequence[Image.Image], count: int, side: float
    ) -> None:
        """Paste up to `count` of these, about `side` pixels wide, mostly against each other."""
        turn = random.choice([0, 12, 180], p=[0.45, 0.35, 0.2])
        variety, huddle = random.choice([0.03, 0.15, 0.35]), random.uniform(0.3, 1)
        feather = ImageFilter.GaussianBlur(random.uniform(0.3, 1.2))
        frame, placed = np.array(self.image.size), list[tuple[NDArray[np.float64], Size]]()
        for _ in range(count):
            cut = objects[int(random.integers(len(objects)))]
            scale = side * np.exp(random.normal(0, variety)) / np.sqrt(cut.width * cut.height)
            width, height = np.multiply(cut.size, min(scale, *(frame / cut.size))).clip(4)
            cut = cut.resize((int(width), int(height)), BICUBIC)
            if random.random() < 0.3:
                cut = cut.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            cut = cut.rotate(random.uniform(-turn, turn), Image.Resampling.BILINEAR, expand=True)
            cut = cut.crop(cut.getbbox())
            size = np.array(cut.size)
            for _ in range(8):
                centre = 0.3 * size + random.random(2) * (frame - 0.6 * size)
                if placed and random.random() < huddle:
                    beside, other = placed[random.integers(len(placed))]
                    sideways = random.choice([0, np.pi]) + random.normal(0, 0.2)
                    angle = random.choice([sideways, random.uniform(0, 2 * np.pi)])
                    apart = random.uniform(0.55, 1.1) * (size + other) / 2
                    centre = beside + apart * [np.cos(angle), np.sin(angle)]
                x, y = (centre - size / 2).astype(int).tolist()
                if self._paste(cut, x, y, feather):
                    placed.append((centre, cut.size))
                    break

    def add_row(self, random: Generator, objects: Sequence[Image.Image], side: float) -> None:
        """Paste some of these in a line, as on a shelf, each touching the last or nearly."""
        axis, step = int(random.random() < 0.15), random.uniform(0.78, 1.08)
        feather = ImageFilter.GaussianBlur(random.uniform(0.2, 1))
        cuts = []
        for index in random.integers(len(objects), size=random.choice([2, 3, 3, 4, 5, 7])):
            size = np.multiply(objects[index].size, side / max(objects[index].size)).clip(4)
            cuts.append(objects[index].resize((int(size[0]), int(size[1])), BICUBIC))
        corner = (np.array(self.image.size) - side) * random.random(2)
        spare = self.image.size[axis] - step * sum(cut.size[axis] for cut in cuts)
        corner[axis] = spare * random.random()
        jitter = random.choice([0, 0.08]) * side
        for cut in cuts:
            x, y = (corner + random.normal(0, [jitter / 4, jitter])).astype(int).tolist()
            self._paste(cut, x, y, feather)
            corner[axis] += step * cut.size[axis]

    def _paste(self, cut: Image.Image, x: int, y: int, feather: ImageFilter.Filter) -> bool:
        """Paste, unless half would be out of the frame or too much of another object hidden."""
        window = (
            max(x - 3, 0),
            max(y - 3, 0),
            min(x + cut.width + 3, self.image.width),
            min(y + cut.height + 3, self.image.height),
        )
        x0, y0, x1, y1 = window
        if x1 <= x0 or y1 <= y0:
            return False
        seen = cut.crop((x0 - x, y0 - y, x1 - x, y1 - y))
        alpha = seen.getchannel("A")
        mask, labels = np.asarray(alpha) > 127, self.labels[y0:y1, x0:x1]
        if 2 * mask.sum() <= np.count_nonzero(np.asarray(cut.getchannel("A")) > 127):
            return False
        areas = 9 * np.bincount(self.labels[::3, ::3].ravel(), minlength=256)
        if (np.bincount(labels[mask], minlength=256) > MOST_HIDDEN * areas)[1:UNSURE].any():
            return False
        layer = self.image.crop(window)
        layer.paste(seen, mask=alpha)
        self.image.paste(layer, window, alpha.filter(feather))
        self.last_label += 1
        labels[mask] = self.last_label
        return True

    def weather(self, random: Generator) -> None:
        """Add haze, noise and blur, as water and microscopes do."""
        pixels = np.asarray(self.image, np.float64)
        if random.random() < 0.25:
            haze = random.uniform(30, 220) + random.normal(0, 25, 3)
            pixels = pixels + random.uniform(0.1, 0.6) * (haze - pixels)
        pixels = pixels + random.normal(0, random.uniform(0, 3), (*self.labels.shape, 1))
        self.image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        if random.random() < 0.4:
            self.image = self.image.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.2)))


class Studio:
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
        elif kind == "empty":
            scene = _plain_floor(random, size)
        else:
            scene = self._floor(random, size)
            for _ in range(random.choice([1, 1, 2, 3])):
                self._add_crowd(random, scene, of_shapes=kind == "shapes")
        scene.weather(random)
        return scene

    def shelf(self, random: Generator) -> Scene:
        size = PORTRAIT if random.random() < 0.25 else LANDSCAPE
        scene = (_plain_floor if random.random() < 0.4 else self._floor)(random, size)
        for _ in range(random.choice([1, 1, 2])):
            alike = self._alike[random.integers(len(self._alike))]
            objects = [self._cut_outs[i] for i in (alike[:1] if random.random() < 0.7 else alike)]
            scene.add_row(random, objects, log_uniform(random, 50, 160))
        scene.weather(random)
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
            tile.labels[(tile.labels > 0) & (tile.labels < UNSURE)] += index * MOST_LABELS
            corner = (index % across * width, index // across * height)
            image.paste(tile.image, corner)
            labels.paste(Image.fromarray(tile.labels), corner)
        return Scene(image, np.array(labels))

    def _floor(self, random: Generator, size: Size) -> Scene:
        if random.random() < 0.3:
            return _plain_floor(random, size)
        crops = (self._any_crop(random, size, 0.3) for _ in range(4))
        scene = min(crops, key=lambda crop: np.count_nonzero(crop.labels))
        scene.labels[scene.labels > 0] = UNSURE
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
