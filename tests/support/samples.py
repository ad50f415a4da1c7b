"""Made-up pictures and a tiny network with a head: whole runs in a second, with no download."""

import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file

import findling
from findling.stages.backbone.weights import find_weights
from findling.stages.lod.head.model import Head

COLOURS = [(220, 40, 40), (40, 200, 60), (250, 220, 30)]
DECOY = (20, 30, 240)
"""The head outlines this colour too, which no `picture` has."""
TINY_HEAD = Path(__file__).with_name("tiny_head.safetensors")


def ground(random, width, height):
    coarse = random.normal((60, 70, 130), 12, (height // 8, width // 8, 3)).astype(np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def picture(number):
    """Return a coloured ellipse on a mottled ground, and its box."""
    random = np.random.default_rng(number)
    width, height = random.integers(120, 200, 2).tolist()
    image = ground(random, width, height)
    x, y = random.uniform(0.15, 0.4, 2) * (width, height)
    box = tuple(round(edge) for edge in (x, y, x + 0.42 * width, y + 0.42 * height))
    ImageDraw.Draw(image).ellipse(box, COLOURS[number % len(COLOURS)])
    return image, box


def write_pictures(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        picture(number)[0].save(folder / f"{number:04d}.jpg", quality=90)
    return folder


def crowd(number, across=6, side=500, share=0.08):
    """Return a square of `across`² ellipses, each `share` of its side wide, and their boxes."""
    random = np.random.default_rng(number)
    image, step, width = ground(random, side, side), side / across, round(share * side)
    places = np.mgrid[:across, :across].reshape(2, -1).T * step
    corners = np.rint(places + random.uniform(0.2, 0.8, places.shape) * (step - width))
    boxes = np.hstack([corners, corners + width])
    for index, box in enumerate(boxes.tolist(), number):
        ImageDraw.Draw(image).ellipse(box, COLOURS[index % len(COLOURS)])
    return image, boxes


def write_crowds(folder, numbers, **shape):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        crowd(number, **shape)[0].save(folder / f"{number:04d}.jpg", quality=90)
    return folder


def write_tiny_model(folder, seed=0):
    """Write the tiny network, and its head, which finds ellipses only if `seed` is 0."""
    checksum = find_weights(str(write_tiny_network(folder, seed))).checksum
    head = Head(checksum, load_file(TINY_HEAD))
    (folder / "head.safetensors").write_bytes(head.to_bytes())
    return folder


def write_tiny_network(folder, seed=0, channels=32):
    """Write a one-layer DINOv2 with random weights, whose tokens follow the local colour."""
    random = np.random.default_rng(seed)

    def noise(*shape, scale=0.02):
        return random.normal(0, scale, shape).astype(np.float32)

    at = "encoder.layer.0"
    tensors = {
        "embeddings.cls_token": noise(1, 1, channels),
        "embeddings.register_tokens": noise(1, 2, channels),
        "embeddings.position_embeddings": noise(1, 1 + 16 * 16, channels),
        "embeddings.patch_embeddings.projection.weight": noise(channels, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": noise(channels),
    }
    dense = {f"attention.attention.{part}": (1, 1) for part in ("query", "key", "value")}
    dense |= {"attention.output.dense": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
    for name, (rows, columns) in dense.items():
        tensors[f"{at}.{name}.weight"] = noise(rows * channels, columns * channels, scale=0.1)
        tensors[f"{at}.{name}.bias"] = noise(rows * channels)
    for name in (f"{at}.norm1", f"{at}.norm2", "layernorm"):
        tensors |= {f"{name}.weight": 1 + noise(channels), f"{name}.bias": noise(channels)}
    for number in (1, 2):
        tensors[f"{at}.layer_scale{number}.lambda1"] = 0.3 + noise(channels)
    config = {
        "model_type": "dinov2_with_registers",
        "hidden_size": channels,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 14,
        "layer_norm_eps": 1e-6,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tiny_vgg(folder, channels=16):
    """Write a narrow VGG16 with random weights, which mostly passes on the local colour."""
    random = np.random.default_rng(0)
    tensors, inputs = {}, 3
    for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        weight = random.normal(0, 0.02 if index else 0.2, (channels, inputs, 3, 3))
        weight[:, :, 1, 1] += np.eye(channels, inputs)
        tensors[f"features.{index}.weight"] = weight
        tensors[f"features.{index}.bias"] = random.normal(0, 0.01, channels)
        inputs = channels
    tensors["pre_logits.fc1.weight"] = random.normal(0, 0.1, (48, channels, 1, 1)) + np.zeros(
        (7, 7)
    )
    tensors["pre_logits.fc1.weight"] += random.normal(0, 0.02, (48, channels, 7, 7))
    tensors["pre_logits.fc1.bias"] = random.normal(0, 0.01, 48)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: v.astype(np.float32) for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "vgg16"}))
    return folder


def tiny_settings(model):
    return {
        "features.model": str(model),
        "features.cells": 100,
        "features.head": str(Path(model, "head.safetensors")),
        # The tiny network's tokens are nearly alike within a colour, and opposed between colours.
        "calibration.recurrence": 0.3,
        "categories.most": len(COLOURS),
        "tuning.tiles": 0,
    }


def set_options(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def objects_by_key(store):
    """Return everything found, bit for bit, without the ids."""
    return {
        image.key: [
            (
                found.box,
                found.score,
                found.category,
                hashlib.sha256(
                    found.embedding.tobytes() + np.asarray(found.box_mask, bool).tobytes()
                ).hexdigest(),
            )
            for found in image.objects
        ]
        for image in findling.open(store).images()
    }


def renumbered(objects):
    """Number the categories of `objects_by_key` as they appear: ids follow a store's history."""
    numbers = {-1: -1}
    return {
        key: [
            (box, score, numbers.setdefault(category, len(numbers)), rest)
            for box, score, category, rest in found
        ]
        for key, found in sorted(objects.items())
    }


def files_below(folder):
    """Return every file with the time of its last write."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def _corrupted(content):
    middle = len(content) // 2
    return content[:middle] + b"\xff" * 8 + content[middle + 8 :]


HARMS = {"emptied": lambda _: b"", "cut": lambda b: b[: len(b) // 2], "spoilt": _corrupted}
"""Ways to corrupt a file's bytes."""
