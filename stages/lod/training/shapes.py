"""Made-up objects, so that the head also knows cells, pills, fruit and boxes on a shelf."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

SIDE = 128


def log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def shape(random: Generator, texture: Image.Image) -> Image.Image:
    """Return a shaded, dented ellipse or rounded box, filled with some of `texture`, as RGBA."""
    from scipy import ndimage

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
