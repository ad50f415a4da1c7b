"""Synthetic scenes: a drawing, jittered, planted on independent noise."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from findling.stages.context import stuff, stuff_training
from findling.stages.context.alignment import HitView
from findling.stages.context.pyramid import Place, decode, hog_level, sample_windows
from findling.stages.context.stuff_training import Mixture

SIDE = 256
OBJECT = 128
"""Pixels along the side of the drawing."""


def clutter(rng, size=(SIDE, SIDE)):
    """Strokes that mostly run one way, a different way in each image."""
    image, grain = Image.new("L", size, 128), rng.uniform(0, np.pi)
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 150):
        start = rng.uniform(-8, np.add(size, 8))
        angle = rng.normal(grain, 0.3)
        line = [*start, *(start + rng.normal(0, 20) * np.array([np.cos(angle), np.sin(angle)]))]
        draw.line(line, int(rng.integers(30, 226)), int(rng.integers(2, 6)))
    return image.filter(ImageFilter.GaussianBlur(0.8)).convert("RGB")


def noise(rng, size=(SIDE, SIDE)):
    field = ndimage.gaussian_filter(rng.normal(size=size[::-1]), 1)
    return Image.fromarray((128 + 140 * field).clip(0, 255).astype(np.uint8)).convert("RGB")


def stripes(rng, size=(SIDE, SIDE)):
    y, x = np.mgrid[: size[1], : size[0]]
    waves = 128 + 90 * np.sin((x + 0.4 * y) / 2.5 + rng.uniform(0, 7)) + rng.normal(0, 4, x.shape)
    return Image.fromarray(waves.clip(0, 255).astype(np.uint8)).convert("RGB")


def drawing(kind, core=None):
    """Return an object. With `core`, its middle 80 pixels are those of that other kind."""
    rng = np.random.default_rng([99, kind])
    image = Image.new("RGB", (OBJECT, OBJECT), (200, 200, 200))
    draw = ImageDraw.Draw(image)
    for _ in range(26):
        centre, radii = rng.uniform(0, OBJECT, 2), rng.uniform(8, 26, 2)
        shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
        shape([*(centre - radii), *(centre + radii)], (int(rng.integers(256)),) * 3, "black", 2)
    if core is not None:
        image.paste(drawing(core).crop((24, 24, 104, 104)), (24, 24))
    return image


def scene(rng, thing, corner=(64, 64), size=(SIDE, SIDE), jitter=2):
    """Return the image, and where in it the object's top left corner went."""
    image = noise(rng, size)
    x, y = np.add(corner, rng.integers(-jitter, jitter + 1, 2)).tolist()
    image.paste(thing, (x, y))
    noisy = np.asarray(image) + rng.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), (x, y)


CENTRE = Place(0, 0, 11, 11)
"""The patch at the middle of a `scene`'s object."""


def view(image, model, place=CENTRE):
    return HitView(hog_level(image), place, model)


def small_stuff_model(components=12):
    """Train on clutter, noise and stripes, through the same arithmetic as the stage."""
    rng = np.random.default_rng(0)
    levels = [hog_level(make(rng)) for make in [clutter] * 4 + [noise] * 2 + [stripes] * 2]
    samples = stuff_training.diamonds(sample_windows(levels, 3500, 9, rng, textured=True), rng)
    mixtures, centres = [], []
    for shape, cells in enumerate(stuff.SHAPES[: stuff_training.TRAINED_SHAPES]):
        features = decode(samples[:, cells]).reshape(len(samples), -1)
        start = features[:: len(features) // components][:components]
        mixture = Mixture(start, np.tile(features.var(axis=0) + 1e-3, (components, 1)))
        for _ in range(2):
            mixture, _ = mixture.refit(stuff_training.powers([samples[:, cells]]))
        mixtures.append(mixture)
        centres.append(stuff_training.centre_moments([samples], shape, mixture))
    return stuff.StuffModel(*stuff_training.assemble(mixtures, centres, [samples]))


class Levels:
    """Stands in for the `Pyramids` of single-level images."""

    def __init__(self, images):
        self._levels = [hog_level(image) for image in images]

    def levels(self, places):
        return [self._levels[place.image] for place in places]


def write_collection(folder, count, size=(208, 176)):
    """Write scenes with the object in varying places; return each file's corner by name."""
    folder.mkdir(parents=True, exist_ok=True)
    corners = {}
    for number in range(count):
        rng = np.random.default_rng([5, number])
        corner = rng.integers(2, np.subtract(size, OBJECT + 2))
        image, corners[f"{number:02d}.png"] = scene(rng, drawing(0), corner, size)
        image.save(folder / f"{number:02d}.png")
    return corners


SMALL_RUN = {
    "whitening.windows": 1500,
    "seeds.count": 16,
    "stuff.components": 8,
    "stuff.samples": 800,
    "stuff.rounds": 3,
    "verification.rounds": 3,
    "verification.survivors": 3,
    "verification.predictors": 5,
}
"""Settings for a whole run on `write_collection`."""
SMALL_TOKEN_RUN = SMALL_RUN | {"hog.patches": 300}
