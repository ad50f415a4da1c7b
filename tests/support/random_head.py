"""Heads with random weights."""

import numpy as np

from findling.stages.lod.head.model import Head
from findling.stages.lod.head.network import CODE, HEADS, KEY, STRIDES, VALUE

OUTPUT_BIASES = (1, 1, 1, 1, 0, 2, -1)
"""Of the last outputs, from `log_distances` on."""


def initial_tensors(channels, random, width=128):
    """Return an untrained network for standardised features with this many channels."""
    blocks = [f"blocks.{index}" for index in range(len(STRIDES))]
    shapes = {
        "layers": (width, channels),
        "margins": (width, 4),
        **{f"{block}.mix": (width, 2 * width) for block in blocks},
        **{f"{block}.add": (width, width) for block in blocks},
        "attention.parts": (HEADS * (2 * KEY + VALUE + 1), width),
        "attention.add": (width, HEADS * (VALUE + 4)),
        "output": (5 * CODE + len(OUTPUT_BIASES), width),
    }
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"{name}.weight"] = random.uniform(-1, 1, (outputs, inputs)) / inputs**0.5
        tensors[f"{name}.bias"] = random.uniform(-1, 1, outputs) / inputs**0.5
    for name in ("norm", "attention.norm", *(f"{block}.norm" for block in blocks)):
        tensors |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    tensors["layers.weight"] *= 0.5
    tensors["output.bias"][-len(OUTPUT_BIASES) :] = OUTPUT_BIASES
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def untrained_head(backbone, scaler, seed, width=128):
    tensors = initial_tensors(len(scaler.mean), np.random.default_rng(seed), width)
    return Head(backbone, scaler.for_raw(tensors))
