"""Runs DINOv2 on one core. Each machine builds the graphs once."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from PIL import Image

from findling.stages.backbone import sessions
from findling.stages.backbone.output import TAPS, BackboneOutput, pixels_for, tapped_layers
from findling.stages.backbone.weights import SIZE_FIELDS, Weights, same_weights
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.spec import Floats

Precision = Literal["int8", "float32"]

GRAPH_VERSION = 4


def check_supported(weights: Weights) -> None:
    config = weights.config
    if not (
        str(config.get("model_type")).startswith("dinov2")
        and not config.get("use_swiglu_ffn")
        and config.get("hidden_act", "gelu") == "gelu"
        and isinstance(config.get("layer_norm_eps"), float)
        and all(type(config.get(name)) is int and config[name] > 0 for name in SIZE_FIELDS)
        and config["hidden_size"] % (16 * config["num_attention_heads"]) == 0  # the kernels' lanes
    ):
        raise UsageError(
            f"{weights.config_path} is not a small, base or large DINOv2 model.",
            "Use one such as facebook/dinov2-with-registers-small.",
        )


def grid_for(width: int, height: int, patches: int) -> tuple[int, int]:
    """Return the rows and columns of a grid of about `patches`, with the image's aspect ratio."""
    scale = (patches / (width * height)) ** 0.5
    rows, columns = (min(max(round(side * scale), 3), patches // 3) for side in (height, width))
    return rows, columns


class Backbone:
    def __init__(
        self, config: dict[str, Any], graphs: Sequence[Path | bytes], outer: sessions.Tensors
    ) -> None:
        from findling.stages.backbone.dinov2 import Transformer

        self._transformer = Transformer(config, graphs, outer)
        self._config, self._outer = config, outer
        self._taps = (*tapped_layers(config["num_hidden_layers"]), config["num_hidden_layers"])
        self._positions = functools.lru_cache(32)(self._stretch_positions)

    def _stretch_positions(self, rows: int, columns: int) -> Floats:
        """Resample the position embeddings to (patch, channel), as PyTorch's bicubic does."""
        square, antialias = self._outer["positions"], self._config["model_type"] != "dinov2"
        side, _, channels = square.shape
        down, across = (_cubic_weights(side, new, antialias) for new in (rows, columns))
        stretched = (down @ square.reshape(side, -1)).reshape(rows, side, channels)
        return np.reshape(across @ stretched, (-1, channels))

    def request(self, image: Image.Image, rows: int, columns: int) -> Callable[[], BackboneOutput]:
        return functools.partial(self.forward, image, rows, columns)

    def forward(self, image: Image.Image, rows: int, columns: int) -> BackboneOutput:
        (tokens,) = self._embed([image], rows, columns)
        output = np.empty((len(tokens), TAPS * tokens.shape[1]), np.float32)
        for tap, (start, end) in enumerate(pairwise((0, *self._taps))):
            self._transformer.run(tokens[None], range(start, end))
            self._transformer.normalise(tokens, end, output, tap * tokens.shape[1])
        return BackboneOutput.of(output, rows, columns)

    def tapped(self, images: Sequence[Image.Image], rows: int, columns: int, tap: int) -> Floats:
        """Return (image, row, column, channel): one tap, without running the layers after it."""
        tokens = self._embed(images, rows, columns)
        self._transformer.run(tokens, range(self._taps[tap]))
        patches = np.concatenate(tokens[:, -rows * columns :])
        self._transformer.normalise(patches, self._taps[tap], patches)
        return patches.reshape(len(images), rows, columns, -1)

    def _embed(self, images: Sequence[Image.Image], rows: int, columns: int) -> Floats:
        """Return (image, token, channel): the class token, any registers, and the patches."""
        side, leading = self._config["patch_size"], self._outer["leading"]
        pixels = np.stack([pixels_for(image, rows, columns, side) for image in images])
        patches = pixels.reshape(-1, side, columns, side * 3).transpose(0, 2, 1, 3)
        own = np.tile(self._positions(rows, columns), (len(images), 1))
        self._transformer.embed(patches.reshape(len(own), -1), own)
        return np.stack([np.vstack([leading, each]) for each in np.split(own, len(images))])

    def trial(self) -> Floats:
        """Return the tokens of a synthetic image, with which each worker checks its graph."""
        size = (140, 112)
        bands = [
            Image.effect_mandelbrot(size, (-2, -1, 0.6, 1), 40),
            Image.linear_gradient("L").resize(size),
            Image.radial_gradient("L").resize(size),
        ]
        return self.forward(Image.merge("RGB", bands), 8, 10).tokens


def _cubic_weights(old: int, new: int, antialias: bool) -> Floats:
    """Return (new, old) weights. Antialiasing drops taps past the edge; else the edge repeats."""
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    width, a = (max(old / new, 1), -0.5) if antialias else (1, -0.75)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / width
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    weights = np.where(x < 1, near, np.where(x < 2, far, 0)) @ np.eye(old)[taps.clip(0, old - 1)]
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), dtype=np.float32)


@sessions.once_per_process
def load_backbone(model: str, checksum: str, precision: Precision) -> Backbone:
    """Return this process's one copy of a backbone, whose weights must have this checksum."""
    weights = same_weights(model, checksum)
    stem = f"{weights.checksum}-{precision}-{GRAPH_VERSION}"
    suffixes = [f"-{number}" for number in range(3 + 4 * weights.config["num_hidden_layers"])]
    graphs, arrays = sessions.built_once(stem, suffixes, lambda: _build(weights, precision))
    backbone = Backbone(weights.config, graphs, arrays)
    agreement = float((backbone.trial() * arrays["trial"]).sum(axis=1).mean())
    sessions.refuse_disagreement(f"{precision} backbone", agreement)
    return backbone


def _build(weights: Weights, precision: Precision) -> sessions.Built:
    """Return the ONNX graphs, with their arrays and float32 `trial` tokens."""
    from findling.stages.backbone.conversion import convert

    try:
        loaded = safetensors.numpy.load_file(weights.tensors_path)
        tensors = {name: values.astype(np.float32, copy=False) for name, values in loaded.items()}
        graphs, arrays = convert(weights.config, tensors, int8=False)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(
            f"{weights.tensors_path} is damaged, or is not DINOv2's: {error}.", "Fetch it again."
        ) from None
    trial = Backbone(weights.config, graphs, arrays).trial()
    if precision == "int8":
        graphs, arrays = convert(weights.config, tensors, int8=True)
    return graphs, {**arrays, "trial": trial}
