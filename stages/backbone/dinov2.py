"""DINOv2's transformer layers (Oquab et al. 2023; with registers, Darcet et al. 2023) in ONNX.

The layers are cut into one graph for each tap, so that a caller can stop early, or merge tokens in
between. Each graph maps "tokens" (image, token, channel) to the same shape.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.stages.backbone.graph import GraphWriter
from findling.stages.backbone.output import PIXEL_MEAN, PIXEL_SPREAD, tapped_layers
from findling.stages.backbone.sessions import Tensors

Layer = tuple[NDArray[np.float32], NDArray[np.float32]]


def build_graph(
    config: Mapping[str, Any], tensors: Tensors, tap: int, biased: bool, *, int8: bool
) -> bytes:
    """Return the layers up to a tap. If `biased`, the input "bias" is added to attention."""
    graph, depth = GraphWriter(), config["num_hidden_layers"]

    def layer(name: str, scaled_by: str | None = None) -> Layer:
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        scale = tensors[f"{scaled_by}.lambda1"] if scaled_by else None
        return (weight, bias) if scale is None else (weight * scale[:, None], bias * scale)

    def normalise(x: str, name: str) -> str:
        return graph.op("LayerNormalization", x, *layer(name), epsilon=config["layer_norm_eps"])

    heads, x = config["num_attention_heads"], graph.op("Identity", "tokens")
    extras = ("", "", "bias") if biased else ()
    for index in range(*(0, *tapped_layers(depth), depth)[tap : tap + 2]):
        at = f"encoder.layer.{index}"
        normal = normalise(x, f"{at}.norm1")
        queries_keys_values = [
            graph.dense(normal, *layer(f"{at}.attention.attention.{part}"), int8=int8)
            for part in ("query", "key", "value")
        ]
        attended = graph.op("MultiHeadAttention", *queries_keys_values, *extras, num_heads=heads)
        projection = layer(f"{at}.attention.output.dense", f"{at}.layer_scale1")
        x = graph.op("Add", x, graph.dense(attended, *projection, int8=int8))
        hidden = graph.dense(normalise(x, f"{at}.norm2"), *layer(f"{at}.mlp.fc1"), int8=int8)
        hidden = graph.op("FastGelu" if int8 else "Gelu", hidden)
        fc2 = layer(f"{at}.mlp.fc2", f"{at}.layer_scale2")
        out = _dense_by_token(graph, hidden, fc2) if int8 else graph.dense(hidden, *fc2, int8=False)
        x = graph.op("Add", x, out)
    shapes = {"tokens": ("image", "token", config["hidden_size"])}
    return graph.serialise(shapes | ({"bias": (1, 1, "token", "token")} if biased else {}), x)


def outer_tensors(config: Mapping[str, Any], tensors: Tensors) -> dict[str, NDArray[np.float32]]:
    """Return what lies outside the graphs: the embedding of 0..255 pixels, and the taps' norms."""
    name = "embeddings.patch_embeddings.projection"
    weight = tensors[f"{name}.weight"].transpose(0, 2, 3, 1) / PIXEL_SPREAD
    bias = tensors[f"{name}.bias"] - (weight * PIXEL_MEAN).sum(axis=(1, 2, 3))
    positions = tensors["embeddings.position_embeddings"][0]
    registers = tensors.get("embeddings.register_tokens", [positions[:0]])[0]
    norms = [f"encoder.layer.{index}.norm1" for index in tapped_layers(config["num_hidden_layers"])]
    return {
        "projection": weight.reshape(len(weight), -1).T.copy(),
        "positions": (positions[1:] + bias).reshape(round(len(positions) ** 0.5), -1, len(bias)),
        "leading": np.vstack([tensors["embeddings.cls_token"][0] + positions[0], registers]),
        "norms": np.array(
            [[tensors[f"{norm}.weight"], tensors[f"{norm}.bias"]] for norm in (*norms, "layernorm")]
        ),
    }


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
