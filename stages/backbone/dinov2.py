"""DINOv2 (Oquab et al. 2023; with registers, Darcet et al. 2023) as an ONNX graph.

The graph takes one image as raw patches and their position embeddings, so it does no resizing. Its
output is (1, token, channel). The tokens are the class token, any registers and the patches. The
channels are those of each of `tapped_layers`, followed by the network's own output.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.stages.backbone.graph import GraphWriter
from findling.stages.backbone.output import PIXEL_MEAN, PIXEL_SPREAD, tapped_layers
from findling.stages.backbone.sessions import Tensors

Layer = tuple[NDArray[np.float32], NDArray[np.float32]]


def build_graph(config: Mapping[str, Any], tensors: Tensors, *, int8: bool) -> bytes:
    graph = GraphWriter()

    def layer(name: str, scaled_by: str | None = None) -> Layer:
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        scale = tensors[f"{scaled_by}.lambda1"] if scaled_by else None
        return (weight, bias) if scale is None else (weight * scale[:, None], bias * scale)

    def normalise(x: str, name: str) -> str:
        return graph.op("LayerNormalization", x, *layer(name), epsilon=config["layer_norm_eps"])

    heads = config["num_attention_heads"]
    x, inputs = _embed(graph, tensors), []
    for index in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{index}"
        inputs.append(normalise(x, f"{at}.norm1"))
        queries_keys_values = [
            graph.dense(inputs[-1], *layer(f"{at}.attention.attention.{part}"), int8=int8)
            for part in ("query", "key", "value")
        ]
        attended = graph.op("MultiHeadAttention", *queries_keys_values, num_heads=heads)
        projection = layer(f"{at}.attention.output.dense", f"{at}.layer_scale1")
        x = graph.op("Add", x, graph.dense(attended, *projection, int8=int8))
        hidden = graph.dense(normalise(x, f"{at}.norm2"), *layer(f"{at}.mlp.fc1"), int8=int8)
        hidden = graph.op("FastGelu" if int8 else "Gelu", hidden)
        fc2 = layer(f"{at}.mlp.fc2", f"{at}.layer_scale2")
        out = _dense_by_token(graph, hidden, fc2) if int8 else graph.dense(hidden, *fc2, int8=False)
        x = graph.op("Add", x, out)
    shapes = {
        "patches": (1, "cells", 3 * config["patch_size"] ** 2),
        "positions": (1, "cells", config["hidden_size"]),
    }
    tapped = [inputs[index] for index in tapped_layers(len(inputs))]
    return graph.serialise(shapes, graph.op("Concat", *tapped, normalise(x, "layernorm"), axis=2))


def _embed(graph: GraphWriter, tensors: Tensors) -> str:
    """Project patches of 0..255 values; the usual normalisation is folded into the weights."""
    name = "embeddings.patch_embeddings.projection"
    weight = tensors[f"{name}.weight"].transpose(0, 2, 3, 1) / PIXEL_SPREAD
    bias = tensors[f"{name}.bias"] - (weight * PIXEL_MEAN).sum(axis=(1, 2, 3))
    patches = graph.dense("patches", weight.reshape(len(weight), -1), bias, int8=False)
    leading = tensors["embeddings.cls_token"] + tensors["embeddings.position_embeddings"][:, :1]
    if "embeddings.register_tokens" in tensors:
        leading = np.concatenate([leading, tensors["embeddings.register_tokens"]], axis=1)
    return graph.op("Concat", leading, graph.op("Add", patches, "positions"), axis=1)


def _dense_by_token(graph: GraphWriter, x: str, layer: Layer) -> str:
    """Add an int8 dense layer with per-token scaling.

    Dynamic quantisation has one scale for the whole input, and here a few tokens are far larger
    than the rest. So each token is divided by its own peak first, and the result multiplied back.
    """
    weight, bias = layer
    peak = graph.op("Max", graph.op("ReduceMax", x, axes=[-1]), np.array(1, np.float32))
    scaled = graph.op("Mul", x, graph.op("Reciprocal", peak))
    product = graph.dense(scaled, weight, None, int8=True)
    return graph.op("Add", graph.op("Mul", product, peak), bias)
