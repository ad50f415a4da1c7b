"""Made-up pictures of some 20 candidates each, and a stand-in for the network that is nearly free.

The tiny network and its head find the ellipses, through the product's own prediction, decoding and
mask refinement. Made-up tokens of the real width are joined to the tiny network's, so every later
stage does its real work. The pictures have 64 patches and not 480, so their masks are small.
Dask loads this module in each worker, where it also counts what is read from the store.
"""

import os
import threading
import zlib
from dataclasses import replace
from functools import cache
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw

from findling.stages.backbone.output import BackboneOutput
from findling.stages.backbone.runtime import load_backbone
from findling.stages.backbone.weights import find_weights
from findling.stages.lod import detector
from findling.stages.lod.head.model import read_head
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.schemas.encodings import l2_normalise
from support import samples

CHANNELS, CELLS = 384, 64
SIDE = 56
COUNTERS_VARIABLE = "FINDLING_BENCHMARK_COUNTERS"
MODELS_VARIABLE = "FINDLING_BENCHMARK_MODELS"
HEAD_EVERY_VARIABLE = "FINDLING_BENCHMARK_HEAD_EVERY"
_SHADES, _NOISE_ROWS, _THEMES = 12, 4096, 10
_COLOURS = [*samples.COLOURS, samples.DECOY]


def write_model(folder):
    """Write weights of the real width, which are never run, and return the settings for them."""
    tiny = samples.write_tiny_model(folder / "tiny")
    wide = samples.write_tiny_network(folder / "wide", channels=CHANNELS)
    head = read_head(str(tiny / "head.safetensors"))
    weight = head.tensors["layers.weight"]
    padded = {"layers.weight": np.pad(weight, [(0, 0), (0, 2 * CHANNELS - weight.shape[1])])}
    head = replace(head, backbone=find_weights(str(wide)).checksum, tensors=head.tensors | padded)
    (wide / "head.safetensors").write_bytes(head.to_bytes())
    settings = samples.tiny_settings(wide) | {"features.cells": CELLS}
    return {k: v for k, v in settings.items() if not k.startswith(("calibration.", "categories."))}


def picture(number):
    """Return a grid of ellipses. In one picture of five, some are small enough to get a crop."""
    random = np.random.default_rng(number)
    across = 5 if random.random() < 0.2 else 4
    image, step = samples.ground(random, SIDE, SIDE), SIDE // across
    draw, colours = ImageDraw.Draw(image), random.permutation(_COLOURS).tolist()
    for row, column in product(range(across), repeat=2):
        x, y = column * step, row * step
        draw.ellipse((x, y, x + step - 2, y + step - 2), tuple(colours[(column + 2 * row) % 4]))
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


@cache
def _tiny_network():
    model = str(Path(os.environ[MODELS_VARIABLE], "tiny"))
    return load_backbone(model, find_weights(model).checksum, "int8")


def request(image, rows, columns):
    """The last channels are both the tokens and the crops' tap. The first are the head's."""
    by_colour, noise = _tables()
    patches = np.asarray(image.resize((columns, rows), Image.Resampling.BOX)).reshape(-1, 3)
    draw = zlib.crc32(patches)
    found = by_colour[(patches.astype(int) * _SHADES >> 8) @ [_SHADES**2, _SHADES, 1]]
    found = np.roll(found, draw % _THEMES, axis=1)  # so that four colours make forty kinds
    whole = l2_normalise(found.mean(axis=0)) + 0.3 * noise[zlib.adler32(patches) % _NOISE_ROWS]
    found += noise[draw % (_NOISE_ROWS - len(patches)) :][: len(patches)]
    layers = np.zeros((rows, columns, 2 * CHANNELS), np.float32)
    layers[..., CHANNELS:] = found.reshape(rows, columns, -1)
    return lambda: BackboneOutput(l2_normalise(whole), layers)


def tapped(images, rows, columns, _tap):
    return np.stack([request(image, rows, columns)().layers[..., CHANNELS:] for image in images])


def find_in_every(nth):
    """Run the head on every nth view. The others borrow its outlines, and pool their own tokens."""
    from findling.stages.kernels.lod.regions import cover_patches

    real_find, calls, last = detector.find_candidates, count(), {}

    def find(head, image, passes):
        grid = passes[0].grid
        if next(calls) % nth and grid in last:
            found, weights = last[grid]
            return replace(found, embeddings=l2_normalise(weights @ passes[0].tokens))
        tiny = _tiny_network().forward(image, *grid).layers
        passes[0].layers[..., : tiny.shape[2]] = tiny
        found = real_find(head, image, passes)
        if nth > 1:
            covers = [cover_patches(*o, *grid) for o in zip(found.masks, found.boxes, strict=True)]
            last[grid] = found, np.array(covers, np.float32).reshape(-1, np.prod(grid)) ** 2
        return found

    return find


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
    detector.Detector._backbone = SimpleNamespace(request=request, tapped=tapped)
    detector.find_candidates = find_in_every(int(os.environ[HEAD_EVERY_VARIABLE]))
    count_reads(os.environ[COUNTERS_VARIABLE])
