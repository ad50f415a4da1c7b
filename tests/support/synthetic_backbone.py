"""Made-up pictures, and a stand-in for the network that costs under a millisecond.

Only `Backbone.forward` is replaced, so, as for any other weights, there is no instance head.
The tokens have the real shapes and about the real entropy, so every later stage does its real work.
Dask loads this module in each worker, where it also counts what is read from the store.
"""

import os
import threading
import zlib
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from findling.stages.backbone.output import BackboneOutput
from findling.stages.backbone.runtime import Backbone
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.schemas.encodings import l2_normalise

CHANNELS = 384
SIZE = (128, 96)
COUNTERS_VARIABLE = "FINDLING_BENCHMARK_COUNTERS"
_SHADES, _NOISE_ROWS = 12, 4096
_KINDS = np.random.default_rng(0).integers(0, 256, (40, 3))


def picture(number):
    """Return an ellipse of one of 40 kinds, and up to two more, on a blotchy ground."""
    random = np.random.default_rng(number)
    ground = random.integers(0, 90, (4, 5, 3), np.uint8)
    ground[1:-1, 1:-1] += 130  # so that about half the regions face inwards, as in photographs
    image = Image.fromarray(ground).resize(SIZE, Image.Resampling.BILINEAR)
    for size in (0.5, 0.25, 0.2)[: random.integers(1, 4)]:
        corner = random.uniform(0.05, 0.95 - size, 2) * SIZE
        colour = _KINDS[random.integers(len(_KINDS))] + random.integers(-8, 9, 3)
        box = (*corner, *(corner + size * np.array(SIZE)))
        ImageDraw.Draw(image).ellipse(box, tuple(colour.clip(0, 255).tolist()))
    return image


@cache
def _tables():
    """Return a token for each colour, alike for alike colours, and rows of noise."""
    random = np.random.default_rng(0)
    colours = np.indices((_SHADES,) * 3).reshape(3, -1).T
    waves = colours @ random.normal(0, 0.4, (3, CHANNELS)) + random.uniform(0, 7, CHANNELS)
    return l2_normalise(np.cos(waves)), 0.7 * l2_normalise(
        random.normal(size=(_NOISE_ROWS, CHANNELS))
    )


def forward(_backbone, image, rows, columns):
    by_colour, noise = _tables()
    patches = np.asarray(image.resize((columns, rows), Image.Resampling.BOX)).reshape(-1, 3)
    first = zlib.crc32(patches) % (_NOISE_ROWS - len(patches) - 1)
    found = by_colour[(patches.astype(int) * _SHADES >> 8) @ [_SHADES**2, _SHADES, 1]]
    middle = np.outer(np.hanning(rows), np.hanning(columns)).astype(np.float32).ravel()
    whole = l2_normalise(middle @ found) + 0.3 * noise[zlib.adler32(patches) % _NOISE_ROWS]
    found += noise[first : first + len(patches)]
    return BackboneOutput(l2_normalise(whole), found.reshape(rows, columns, -1))


def count_reads(folder):
    """Keep this process's requests and bytes in a file, where the benchmark sees them."""
    counts = np.memmap(f"{folder}/{os.getpid()}", np.int64, "w+", shape=2)
    real_read, counting = Files.read, threading.Lock()

    def read(*arguments):
        data = real_read(*arguments)
        with counting:
            counts[:] += (1, len(data or b""))
        return data

    Files.read = read


def dask_setup(_worker):
    Backbone.forward = forward
    count_reads(os.environ[COUNTERS_VARIABLE])
