"""VGG16 (Simonyan and Zisserman 2015) as three ONNX graphs: to relu4_3, to relu5_3, and fc6.

The int8 convolutions use static quantisation, calibrated once on a few photographs.
"""

import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from PIL import Image

from findling.stages.backbone import sessions
from findling.stages.backbone.graph import WEIGHT_LIMIT, GraphWriter, weight_levels
from findling.stages.backbone.output import PIXEL_MEAN, PIXEL_SPREAD
from findling.stages.backbone.runtime import Precision
from findling.stages.backbone.sessions import Tensors, open_session
from findling.stages.backbone.weights import Weights, same_weights
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array, Floats

VGG_MODEL = "timm/vgg16.tv_in1k"
VGG_GRAPH_VERSION = 1
TO_RELU4_3 = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)
TO_RELU5_3 = (24, 26, 28)
AFTER_POOLING = (5, 10, 17, 24)
"""Convolutions are numbered by their index in torchvision's list of modules."""
FC6 = "pre_logits.fc1"
SUFFIXES = ("-relu4_3", "-relu5_3", "-fc6")

PIXEL_STEP, PIXEL_ZERO = 0.0187, 114
"""The input's quantisation scale and zero point, which cover every normalised pixel value."""
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png")
HEADROOM = 1.4
"""Activations are clipped at this many times the maximum seen in calibration."""


class Vgg:
    def __init__(self, graphs: Sequence[Path | bytes]) -> None:
        self._early, self._late, self._fc6 = map(open_session, graphs)

    def layers(self, image: Image.Image) -> tuple[Floats, Floats]:
        """Return relu4_3 and relu5_3 of an RGB image at its own size, as (row, column, channel)."""
        relu4_3 = _run(self._early, _normalised(image))
        return relu4_3[0], _run(self._late, relu4_3)[0]

    def fc6(self, pooled: Floats) -> Floats:
        """Return fc6, after its ReLU, for each of (region, 7, 7, channel)."""
        return _run(self._fc6, pooled.reshape(len(pooled), -1))

    def summary(self, image: Image.Image) -> Floats:
        """Return fc6 of the whole image, squashed to 224 × 224."""
        maps = self.layers(image.resize((224, 224), Image.Resampling.BICUBIC))[1]
        return np.asarray(self.fc6(maps.reshape(1, 7, 2, 7, 2, -1).max(axis=(2, 4)))[0])

    def trial(self) -> Floats:
        return l2_normalise(self.summary(_photograph("rocket.jpg")))


def vgg_widths(weights: Weights) -> tuple[int, int]:
    """Return the channels of relu5_3 and of fc6, refusing a model that is not VGG16."""
    try:
        with safetensors.safe_open(weights.tensors_path, "np") as tensors:
            for index in (*TO_RELU4_3, *TO_RELU5_3):
                tensors.get_slice(f"features.{index}.weight")
            outputs, channels, *_ = tensors.get_slice(f"{FC6}.weight").get_shape()
    except safetensors.SafetensorError as error:
        raise UsageError(
            f"{weights.tensors_path} is damaged, or is not VGG16 without batch norm: {error}.",
            f"Use {VGG_MODEL}.",
        ) from None
    return channels, outputs


@sessions.once_per_process
def load_vgg(model: str, checksum: str, precision: Precision) -> Vgg:
    """Return this process's one copy of the network, whose weights must have this checksum."""
    stem = f"{checksum}-{precision}-{VGG_GRAPH_VERSION}"
    graphs, arrays = sessions.built_once(stem, SUFFIXES, lambda: _build(model, checksum, precision))
    network = Vgg(graphs)
    sessions.refuse_disagreement(f"{precision} VGG16", float(network.trial() @ arrays["trial"]))
    return network


def _build(model: str, checksum: str, precision: Precision) -> sessions.Built:
    """Return the three graphs, and the float32 result of `Vgg.trial`."""
    weights = same_weights(model, checksum, "features.supervised_model")
    with safetensors.safe_open(weights.tensors_path, "np") as file:
        names = [name for name in file.keys() if name.startswith(("features.", FC6))]  # noqa: SIM118
        tensors = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
    dense = tensors.pop(f"{FC6}.weight").transpose(0, 2, 3, 1)
    dense, bias = dense.reshape(len(dense), -1), tensors[f"{FC6}.bias"]

    maps = _normalised(_photograph("rocket.jpg").resize((224, 224), Image.Resampling.BICUBIC))
    for layers in (TO_RELU4_3, TO_RELU5_3):
        maps = _run(open_session(_convolutions(tensors, layers, None)), maps)
    pooled = maps.reshape(7, 2, 7, 2, -1).max(axis=(1, 3))
    trial = l2_normalise(np.maximum(dense @ pooled.ravel() + bias, 0))

    scales = _calibrate(tensors) if precision == "int8" else None
    graphs = [_convolutions(tensors, layers, scales) for layers in (TO_RELU4_3, TO_RELU5_3)]
    writer = GraphWriter()
    if scales is None:
        fc6 = writer.op("Add", writer.op("MatMul", "x", dense.T), bias)
    else:
        fc6 = writer.op("DynamicQuantizeMatMul", "x", *weight_levels(dense.T), "", bias)
    return [*graphs, writer.serialise({"x": np.float32}, writer.op("Relu", fc6))], {"trial": trial}


def _convolutions(
    tensors: Tensors, layers: Sequence[int], scales: Mapping[int, float] | None
) -> bytes:
    """Return a graph from and to (1, row, column, channel), in int8 if `scales` are given."""
    graph = GraphWriter()
    x = "x"
    if scales is not None:
        first = layers[0] == 0
        scale = _scale(PIXEL_STEP, PIXEL_ZERO) if first else _scale(scales[TO_RELU4_3[-1]])
        x = graph.op("QuantizeLinear", x, *scale)
    x = graph.op("Transpose", x, perm=[0, 3, 1, 2])
    for index in layers:
        if index in AFTER_POOLING:
            x = graph.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        weight, bias = (tensors[f"features.{index}.{part}"] for part in ("weight", "bias"))
        if scales is None:
            x = graph.op("Relu", graph.op("Conv", x, weight, bias, pads=[1] * 4))
            continue
        weight_scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)), 1e-6) / WEIGHT_LIMIT
        levels = np.rint(weight / weight_scales[:, None, None, None]).astype(np.int8)
        offsets = np.rint(bias / (weight_scales * scale[0])).astype(np.int32)
        incoming, scale = scale, _scale(scales[index])  # zero is its least value: that is the ReLU
        weighting = (levels, weight_scales, np.zeros(len(weight), np.int8))
        x = graph.op("QLinearConv", x, *incoming, *weighting, *scale, offsets, pads=[1] * 4)
    x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
    if scales is not None:
        x = graph.op("DequantizeLinear", x, *scale)
    return graph.serialise({"x": np.float32}, x)


def _scale(step: float, zero: int = 0) -> tuple[Array, Array]:
    return np.array(step, np.float32), np.array(zero, np.uint8)


def _calibrate(tensors: Tensors) -> dict[int, float]:
    """Return each layer's output scale, rounded coarsely so that all processors agree on it."""
    maps = np.concatenate([_normalised(_photograph(n).resize((192, 192))) for n in PHOTOGRAPHS])
    scales = {}
    for index in (*TO_RELU4_3, *TO_RELU5_3):
        layer = open_session(_convolutions(tensors, [index], None))
        maps = np.concatenate([_run(layer, image[None]) for image in maps])
        octaves = np.log2(HEADROOM * max(maps.max(), 1e-6) / 255)
        scales[index] = float(2 ** (np.rint(4 * octaves) / 4))
    return scales


def _photograph(name: str) -> Image.Image:
    path = importlib.metadata.distribution("scikit-image").locate_file(f"skimage/data/{name}")
    with Image.open(str(path)) as image:
        return image.convert("RGB")


def _normalised(image: Image.Image) -> Floats:
    return np.asarray((np.asarray(image)[None] - PIXEL_MEAN) / PIXEL_SPREAD, np.float32)


def _run(session: Any, x: Floats) -> Floats:
    return np.asarray(session.run(None, {"x": x})[0])
