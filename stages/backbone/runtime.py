"""Runs DINOv2 with ONNX Runtime on one core. Each machine builds the graph once."""

import functools
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image

from findling.stages.backbone import sessions
from findling.stages.backbone.output import BackboneOutput, pixels_for
from findling.stages.backbone.weights import SIZE_FIELDS, Weights, same_weights
from findling.storage_schemas.errors import UsageError

Precision = Literal["int8", "float32"]

GRAPH_VERSION = 2


def check_supported(weights: Weights) -> None:
    config = weights.config
    if not (
        str(config.get("model_type")).startswith("dinov2")
        and not config.get("use_swiglu_ffn")
        and config.get("hidden_act", "gelu") == "gelu"
        and isinstance(config.get("layer_norm_eps"), float)
        and all(type(config.get(name)) is int and config[name] > 0 for name in SIZE_FIELDS)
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
    def __init__(self, config: dict[str, Any], graph: Path | bytes, positions: NDArray[np.float32]):
        self._session = sessions.open_session(graph)
        self._patch = int(config["patch_size"])
        self._antialias = config["model_type"] == "dinov2_with_registers"
        self._square = positions
        self._positions = functools.lru_cache(32)(self._stretch_positions)

    def _stretch_positions(self, rows: int, columns: int) -> NDArray[np.float32]:
        """Resample the position embeddings to (patch, channel), as PyTorch's bicubic does."""
        side, _, channels = self._square.shape
        down, across = (_cubic_weights(side, new, self._antialias) for new in (rows, columns))
        stretched = (down @ self._square.reshape(side, -1)).reshape(rows, side, channels)
        return np.reshape(across @ stretched, (-1, channels))

    def forward(self, image: Image.Image, rows: int, columns: int) -> BackboneOutput:
        """Run one image. A batch would share one int8 scale, and so change the results."""
        side = self._patch
        pixels = pixels_for(image, rows, columns, side)
        patches = pixels.reshape(rows, side, columns, side * 3).transpose(0, 2, 1, 3)
        inputs = {
            "patches": patches.reshape(1, rows * columns, -1).astype(np.float32),
            "positions": self._positions(rows, columns)[None],
        }
        return BackboneOutput.of(self._session.run(None, inputs)[0][0], rows, columns)

    def trial(self) -> NDArray[np.float32]:
        """Return the tokens of a synthetic image, with which each worker checks its graph."""
        size = (140, 112)
        bands = [
            Image.effect_mandelbrot(size, (-2, -1, 0.6, 1), 40),
            Image.linear_gradient("L").resize(size),
            Image.radial_gradient("L").resize(size),
        ]
        return self.forward(Image.merge("RGB", bands), 8, 10).tokens


def _cubic_weights(old: int, new: int, antialias: bool) -> NDArray[np.float32]:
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
    (graph,), arrays = sessions.built_once(stem, [""], lambda: _build(weights, precision))
    backbone = Backbone(weights.config, graph, arrays["positions"])
    agreement = float((backbone.trial() * arrays["trial"]).sum(axis=1).mean())
    sessions.refuse_disagreement(f"{precision} backbone", agreement)
    return backbone


def _build(weights: Weights, precision: Precision) -> sessions.Built:
    """Return the ONNX graph, with the position embeddings and float32 `trial` tokens."""
    from findling.stages.backbone.dinov2 import build_graph

    try:
        loaded = safetensors.numpy.load_file(weights.tensors_path)
        tensors = {name: values.astype(np.float32, copy=False) for name, values in loaded.items()}
        flat = tensors["embeddings.position_embeddings"][0, 1:]
        exact = build_graph(weights.config, tensors, int8=False)
    except (safetensors.SafetensorError, KeyError) as error:
        raise UsageError(
            f"{weights.tensors_path} is damaged, or is not DINOv2's: {error}.", "Fetch it again."
        ) from None
    positions = flat.reshape(round(len(flat) ** 0.5), -1, flat.shape[1])
    trial = Backbone(weights.config, exact, positions).trial()
    graph = build_graph(weights.config, tensors, int8=True) if precision == "int8" else exact
    return [graph], {"positions": positions, "trial": trial}
