"""Pictures to train on: photographs under their pseudo-labels, and copy-paste scenes of those.

In a scene every pasted object is known, though objects touch and hide each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from scipy import ndimage

from findling.stages.backbone.output import TAPS
from findling.stages.lod.head.decoding import InstanceMask
from findling.stages.lod.head.network import Floats
from findling.stages.lod.tiles import Size
from findling.stages.lod.training.examples import IGNORE_LABEL, PATCH
from findling.storage_schemas.schemas.encodings import Mask, l2_normalise
from findling.storage_schemas.schemas.spec import Array, Bytes, Doubles

MAX_LABELS = 150
"""In one picture, which leaves labels for the objects that are pasted on it."""
MAX_SHARED = 0.3
"""An object is ignored if more than this share of it belongs to better ones."""
MIN_CUT_OUT_PIXELS = 100
MAX_HIDDEN = 0.3
BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class CutOut:
    image: Image.Image
    """RGBA."""
    embedding: Floats


@dataclass(frozen=True)
class LabelledImage:
    image: Image.Image
    labels: Image.Image
    """A label map of the same size; see `IGNORE_LABEL`."""
    cut_outs: tuple[CutOut, ...]


Photos = Sequence[LabelledImage]


def label_image(
    image: Image.Image, layers: Floats, objects: Sequence[InstanceMask], ignored: Mask
) -> LabelledImage:
    """Label `objects`, which come best first. Nothing else is taught where `ignored` is set.

    `image` has `PATCH` pixels a patch, `ignored` is (y, x), and `layers` are its features. An
    object that touches a border is cut off, and gives no cut-out.
    """
    labels, taken = np.where(ignored, IGNORE_LABEL, 0).astype(np.uint8), np.zeros_like(ignored)
    tokens, cut_outs = l2_normalise(np.split(layers, TAPS, axis=2)[-1]), []
    for label, outline in enumerate(objects[:MAX_LABELS], 1):
        window, mask = placed(outline, image.size)
        mask = ndimage.binary_fill_holes(mask)
        free = mask & ~taken[window]
        if free.sum() <= (1 - MAX_SHARED) * mask.sum():
            labels[window][free] = IGNORE_LABEL
            continue
        labels[window][free] = label
        taken[window] |= mask
        whole = np.zeros_like(taken)
        whole[window] = mask
        if whole.sum() == whole[1:-1, 1:-1].sum() and (cut_out := _cut_out(image, whole, tokens)):
            cut_outs.append(cut_out)
    return LabelledImage(image, Image.fromarray(labels), tuple(cut_outs))


def placed(outline: InstanceMask, size: tuple[int, int]) -> tuple[tuple[slice, slice], Mask]:
    """Return an object's window in a picture of this width and height, and its mask there."""
    x0, y0 = np.minimum(np.rint(outline.box[:2] * size), np.subtract(size, 1)).astype(int)
    x1, y1 = np.maximum(np.rint(outline.box[2:] * size), [x0 + 1, y0 + 1]).astype(int)
    mask = Image.fromarray(outline.mask).resize((x1 - x0, y1 - y0), Image.Resampling.NEAREST)
    return (slice(y0, y1), slice(x0, x1)), np.array(mask)


def _cut_out(image: Image.Image, mask: Mask, tokens: Floats) -> CutOut | None:
    # A rim of its old background would give the object away.
    inner = ndimage.binary_erosion(mask, border_value=1)
    if inner.sum() < MIN_CUT_OUT_PIXELS:
        return None
    alpha = Image.fromarray(inner).convert("L")
    box = alpha.getbbox()
    cut = image.crop(box)
    cut.putalpha(alpha.crop(box))
    cover = np.asarray(alpha.reduce(PATCH), np.float32)
    return CutOut(cut, l2_normalise(cover.ravel() @ tokens.reshape(cover.size, -1)))


@dataclass
class Scene:
    image: Image.Image
    labels: Bytes
    last_label: int = MAX_LABELS

    def add_crowd(
        self, random: Generator, objects: Sequence[Image.Image], count: int, side: float
    ) -> None:
        """Paste up to `count` of these, about `side` pixels wide, mostly against each other."""
        turn = random.choice([0, 12, 180], p=[0.45, 0.35, 0.2])
        variety, huddle = random.choice([0.03, 0.15, 0.35]), random.uniform(0.3, 1)
        feather = ImageFilter.GaussianBlur(random.uniform(0.3, 1.2))
        frame, placed = np.array(self.image.size), list[tuple[Doubles, Size]]()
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
                if self._paste(cut, centre - size / 2, feather):
                    placed.append((centre, cut.size))
                    break

    def _paste(self, cut: Image.Image, at: Array, feather: ImageFilter.Filter) -> bool:
        """Paste, unless half would be out of the frame, or too much of an object hidden."""
        x, y = at.astype(int).tolist()
        x0, x1 = max(x - 3, 0), min(x + cut.width + 3, self.image.width)
        y0, y1 = max(y - 3, 0), min(y + cut.height + 3, self.image.height)
        if x1 <= x0 or y1 <= y0 or self.last_label + 1 == IGNORE_LABEL:
            return False
        seen = cut.crop((x0 - x, y0 - y, x1 - x, y1 - y))
        alpha = seen.getchannel("A")
        mask, labels = np.asarray(alpha) > 127, self.labels[y0:y1, x0:x1]
        if 2 * mask.sum() <= np.count_nonzero(np.asarray(cut.getchannel("A")) > 127):
            return False
        areas = 9 * np.bincount(self.labels[::3, ::3].ravel(), minlength=256)
        if (np.bincount(labels[mask], minlength=256) > MAX_HIDDEN * areas)[1:IGNORE_LABEL].any():
            return False
        layer = self.image.crop((x0, y0, x1, y1))
        layer.paste(seen, mask=alpha)
        self.image.paste(layer, (x0, y0), alpha.filter(feather))
        self.last_label += 1
        labels[mask] = self.last_label
        return True


def random_crop(random: Generator, photos: Photos, size: Size, least: float) -> Scene:
    """Take a window of one photograph, at least `least` as wide as the largest of this shape."""
    photo = photos[int(random.integers(len(photos)))]
    frame = np.array(photo.image.size)
    sides = np.multiply(size, min(frame / size) * random.uniform(least, 0.999))
    x0, y0 = random.uniform(0, frame - sides)
    box = (x0, y0, x0 + sides[0], y0 + sides[1])
    labels = photo.labels.resize(size, Image.Resampling.NEAREST, box)
    return Scene(photo.image.resize(size, BICUBIC, box), np.array(labels))


def mosaic(random: Generator, photos: Photos, size: Size, across: int, least: float) -> Scene:
    """A square grid of shrunken `random_crop`s: small objects in their own surroundings."""
    width, height = (-(-side // across) for side in size)
    image, labels, count = Image.new("RGB", size), Image.new("L", size), 0
    for index in range(across**2):
        part = random_crop(random, photos, (width, height), least)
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
