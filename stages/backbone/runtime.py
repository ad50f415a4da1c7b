"""Runs DINOv2 with ONNX Runtime on one core. Each machine builds the graphs once."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image

from findling.stages.backbone import sessions
from findling.stages.backbone.output import TAPS, BackboneOutput, pixels_for
from findling.stages.backbone.token_merging import cluster_tokens, group_means
from findling.stages.backbone.weights import SIZE_FIELDS, Weights, same_weights
from findling.storage_schemas.errors import UsageError

Precision = Literal["int8", "float32"]

GRAPH_VERSION = 2
GRAPHS = [(tap, biased) for tap in range(TAPS) for biased in (False, True) if tap or not biased]
"""Merged tokens need a bias on attention, and without one the runtime has a quicker kernel."""
KEPT_SHARES = {1: 0.55, 2: 0.35}
"""With merging, the tokens on the way to these taps, as shares of the patches."""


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
    def __init__(
        self, config: dict[str, Any], graphs: Sequence[Path | bytes], outer: sessions.Tensors
    ) -> None:
        self._sessions = dict(zip(GRAPHS, map(sessions.open_session, graphs), strict=True))
        self._config, self._outer = config, outer
        self._positions = functools.lru_cache(32)(self._stretch_positions)

    def _stretch_positions(self, rows: int, columns: int) -> NDArray[np.float32]:
        """Resample the position embeddings to (patch, channel), as PyTorch's bicubic does."""
        square, antialias = self._outer["positions"], self._config["model_type"] != "dinov2"
        side, _, channels = square.shape
        down, across = (_cubic_weights(side, new, antialias) for new in (rows, columns))
        stretched = (down @ square.reshape(side, -1)).reshape(rows, side, channels)
        return np.reshape(across @ stretched, (-1, channels))

    def request(
        self, image: Image.Image, rows: int, columns: int, merge: bool
    ) -> Callable[[], BackboneOutput]:
        return functools.partial(self.forward, image, rows, columns, merge)

    def forward(
        self, image: Image.Image, rows: int, columns: int, merge: bool = False
    ) -> BackboneOutput:
        """Run one image. With `merge`, alike patches share what the late layers add to them."""
        tokens = self._embed(image, rows, columns)
        groups, leading = np.arange(len(tokens)), len(tokens) - rows * columns
        output = np.empty((len(tokens), TAPS, tokens.shape[1]), np.float32)
        for tap in range(TAPS):
            if merge and tap in KEPT_SHARES:
                features = group_means(output[:, tap - 1], groups)[leading:]
                coarser = cluster_tokens(features, int(KEPT_SHARES[tap] * rows * columns))
                groups = np.append(np.arange(leading), leading + coarser)[groups]
            if merge and tap:
                merged = group_means(tokens, groups)
                tokens += (self._run(tap, merged[None], np.bincount(groups))[0] - merged)[groups]
            else:
                tokens = self._run(tap, tokens[None])[0]
            output[:, tap] = self._normalise(tokens, tap)
        return BackboneOutput.of(output.reshape(len(tokens), -1), rows, columns)

    def tapped(
        self, images: Sequence[Image.Image], rows: int, columns: int, tap: int
    ) -> NDArray[np.float32]:
        """Return (image, row, column, channel): one tap, without running the layers after it.

        The images share one int8 scale, so their company changes the rounding.
        """
        tokens = np.stack([self._embed(image, rows, columns) for image in images])
        for step in range(tap + 1):
            tokens = self._run(step, tokens)
        patches = self._normalise(tokens[:, -rows * columns :], tap)
        return patches.reshape(len(images), rows, columns, -1)

    def _embed(self, image: Image.Image, rows: int, columns: int) -> NDArray[np.float32]:
        """Return (token, channel): the class token, any registers, and the patches."""
        side = self._config["patch_size"]
        pixels = pixels_for(image, rows, columns, side).reshape(rows, side, columns, side * 3)
        patches = pixels.transpose(0, 2, 1, 3).reshape(rows * columns, -1).astype(np.float32)
        embedded = patches @ self._outer["projection"] + self._positions(rows, columns)
        return np.vstack([self._outer["leading"], embedded])

    def _run(self, tap: int, tokens: NDArray[np.float32], sizes: Any = None) -> NDArray[np.float32]:
        """A merged token draws as much attention as the `sizes` tokens that it stands for."""
        inputs = {"tokens": tokens}
        if sizes is not None:
            inputs["bias"] = np.tile(np.log(sizes, dtype=np.float32), (1, 1, len(sizes), 1))
        return np.asarray(self._sessions[tap, sizes is not None].run(None, inputs)[0])

    def _normalise(self, tokens: NDArray[np.float32], tap: int) -> NDArray[np.float32]:
        (weight, bias), normal = self._outer["norms"][tap], tokens - tokens.mean(-1, keepdims=True)
        variances = np.vecdot(normal, normal)[..., None] / len(weight)
        normal /= np.sqrt(variances + self._config["layer_norm_eps"])
        return np.asarray(normal * weight + bias)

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
    stem = f"{weights.checksum}-{precision}-{GRAPH_VERSION}-parts"
    suffixes = [f"-{number}" for number in range(len(GRAPHS))]
    graphs, arrays = sessions.built_once(stem, suffixes, lambda: _build(weights, precision))
    backbone = Backbone(weights.config, graphs, arrays)
    agreement = float((backbone.trial() * arrays["trial"]).sum(axis=1).mean())
    sessions.refuse_disagreement(f"{precision} backbone", agreement)
    return backbone


def _build(weights: Weights, precision: Precision) -> sessions.Built:
    """Return the ONNX graphs, with the tensors outside them and float32 `trial` tokens."""
    from findling.stages.backbone.dinov2 import build_graph, outer_tensors

    try:
        loaded = safetensors.numpy.load_file(weights.tensors_path)
        tensors = {name: values.astype(np.float32, copy=False) for name, values in loaded.items()}
        outer = outer_tensors(weights.config, tensors)
        graphs = [build_graph(weights.config, tensors, *part, int8=False) for part in GRAPHS]
    except (safetensors.SafetensorError, KeyError) as error:
        raise UsageError(
            f"{weights.tensors_path} is damaged, or is not DINOv2's: {error}.", "Fetch it again."
        ) from None
    trial = Backbone(weights.config, graphs, outer).trial()
    if precision == "int8":
        graphs = [build_graph(weights.config, tensors, *part, int8=True) for part in GRAPHS]
    return graphs, outer | {"trial": trial}
