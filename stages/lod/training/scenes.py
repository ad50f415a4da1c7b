"""Copy-paste scenes, in which every object is known though objects touch and hide each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from findling.stages.lod.training.examples import IGNORE_LABEL
from findling.stages.lod.training.pseudo_labels import MAX_LABELS, LabelledImage

Size = tuple[int, int]

MAX_HIDDEN, MAX_HIDDEN_IN_GROUPS = 0.3, 0.45
BICUBIC = Image.Resampling.BICUBIC


@dataclass
class Scene:
    image: Image.Image
    labels: NDArray[np.uint8]
    last_label: int = MAX_LABELS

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
            cut = _scaled(cut, min(scale, *(frame / cut.size)))
            if random.random() < 0.3:
                cut = cut.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            cut = cut.rotate(random.uniform(-turn, turn), Image.Resampling.BILINEAR, expand=True)
            cut = cut.crop(cut.getbbox())
            size = np.array(cut.size)
            for _ in range(8):
                centre = 0.3 * size + random.random(2) * (frame - 0.6 * size)
                if placed and random.random() < huddle:
                    beside, other = placed[int(random.integers(len(placed)))]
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
        chosen = random.integers(len(objects), size=random.choice([2, 3, 3, 4, 5, 7]))
        cuts = [_scaled(objects[index], side / max(objects[index].size)) for index in chosen]
        corner = (np.array(self.image.size) - side) * random.random(2)
        spare = self.image.size[axis] - step * sum(cut.size[axis] for cut in cuts)
        corner[axis] = spare * random.random()
        jitter = random.choice([0, 0.08]) * side
        for cut in cuts:
            x, y = (corner + random.normal(0, [jitter / 4, jitter])).astype(int).tolist()
            self._paste(cut, x, y, feather)
            corner[axis] += step * cut.size[axis]

    def add_group(self, random: Generator, objects: Sequence[Image.Image], side: float) -> None:
        """Paste each of these over or under the last, as people stand for a photograph."""
        feather, frame = (
            ImageFilter.GaussianBlur(random.uniform(0.3, 1.2)),
            np.array(self.image.size),
        )
        centre, placed = frame * random.uniform([0.15, 0.4], [0.4, 0.75]), []
        last = None
        for cut in objects:
            scale = side * np.exp(random.normal(0, 0.2)) / np.sqrt(cut.width * cut.height)
            cut = _scaled(cut, min(scale, *(1.1 * frame / cut.size)))
            if random.random() < 0.5:
                cut = cut.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            size = np.array(cut.size)
            if last is not None:
                is_beside = random.random() < 0.75
                angle = random.normal(0, 0.25) if is_beside else random.uniform(0, 2 * np.pi)
                apart = random.uniform(0.45, 0.9) * (size + last) / 2
                centre = centre + apart * [np.cos(angle), np.sin(angle)]
            last = size
            placed.append((cut, (centre - size / 2).astype(int).tolist()))
        for index in random.permutation(len(placed)):
            cut, (x, y) = placed[index]
            self._paste(cut, x, y, feather, MAX_HIDDEN_IN_GROUPS)

    def _paste(
        self,
        cut: Image.Image,
        x: int,
        y: int,
        feather: ImageFilter.Filter,
        max_hidden: float = MAX_HIDDEN,
    ) -> bool:
        """Paste, unless half would be out of the frame or too much of another object hidden."""
        window = (
            max(x - 3, 0),
            max(y - 3, 0),
            min(x + cut.width + 3, self.image.width),
            min(y + cut.height + 3, self.image.height),
        )
        x0, y0, x1, y1 = window
        if x1 <= x0 or y1 <= y0 or self.last_label + 1 == IGNORE_LABEL:
            return False
        seen = cut.crop((x0 - x, y0 - y, x1 - x, y1 - y))
        alpha = seen.getchannel("A")
        mask, labels = np.asarray(alpha) > 127, self.labels[y0:y1, x0:x1]
        if 2 * mask.sum() <= np.count_nonzero(np.asarray(cut.getchannel("A")) > 127):
            return False
        areas = 9 * np.bincount(self.labels[::3, ::3].ravel(), minlength=256)
        if (np.bincount(labels[mask], minlength=256) > max_hidden * areas)[1:IGNORE_LABEL].any():
            return False
        layer = self.image.crop(window)
        layer.paste(seen, mask=alpha)
        self.image.paste(layer, window, alpha.filter(feather))
        self.last_label += 1
        labels[mask] = self.last_label
        return True

    def augment_colours(self, random: Generator) -> None:
        """Add haze, noise and blur, as water and microscopes do."""
        pixels = np.asarray(self.image, np.float64)
        if random.random() < 0.25:
            haze = random.uniform(30, 220) + random.normal(0, 25, 3)
            pixels = pixels + random.uniform(0.1, 0.6) * (haze - pixels)
        pixels = pixels + random.normal(0, random.uniform(0, 3), (*self.labels.shape, 1))
        self.image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        if random.random() < 0.4:
            self.image = self.image.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.2)))


def random_crop(random: Generator, photo: LabelledImage, size: Size, least: float) -> Scene:
    """Take a window of this shape, at least `least` as wide as the largest that fits."""
    frame = np.array(photo.image.size)
    sides = np.multiply(size, min(frame / size) * random.uniform(least, 0.999))
    x0, y0 = random.uniform(0, frame - sides)
    box = (x0, y0, x0 + sides[0], y0 + sides[1])
    labels = photo.labels.resize(size, Image.Resampling.NEAREST, box)
    return Scene(photo.image.resize(size, BICUBIC, box), np.array(labels))


def mosaic(
    random: Generator, photos: Sequence[LabelledImage], size: Size, across: int, least: float
) -> Scene:
    """A square grid of shrunken `random_crop`s: small objects in their own surroundings."""
    width, height = (-(-side // across) for side in size)
    image, labels, count = Image.new("RGB", size), Image.new("L", size), 0
    for index in range(across**2):
        part = random_crop(
            random, photos[int(random.integers(len(photos)))], (width, height), least
        )
        on_object = (part.labels > 0) & (part.labels < IGNORE_LABEL)
        present, numbers = np.unique(part.labels[on_object], return_inverse=True)
        numbers += count + 1
        part.labels[on_object] = np.where(numbers > MAX_LABELS, IGNORE_LABEL, numbers)
        count += len(present)
        corner = (index % across * width, index // across * height)
        image.paste(part.image, corner)
        labels.paste(Image.fromarray(part.labels), corner)
    return Scene(image, np.array(labels))


def _scaled(cut: Image.Image, scale: float) -> Image.Image:
    return cut.resize((max(int(cut.width * scale), 4), max(int(cut.height * scale), 4)), BICUBIC)
