"""Converts DINOv2's published tensors to an ONNX graph for each matrix product, and arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from findling.stages.backbone.graph import GraphWriter, weight_levels
from findling.stages.backbone.output import PIXEL_MEAN, PIXEL_SPREAD
from findling.stages.backbone.sessions import Built, Tensors
from findling.stages.kernels.simd import WIDTH


def convert(config: Mapping[str, Any], tensors: Tensors, *, int8: bool) -> Built:
    """Return the graphs: attention's two products, the embedding's, and each layer's four."""
    width = config["hidden_size"]

    def layer(name: str, scale: Any = 1) -> Any:
        """Return (input + 1, output): the weights, and below them the bias."""
        return np.vstack([tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]]) * np.float32(scale)

    def product(weights: NDArray[Any] | None = None, *, transposed: bool = False) -> bytes:
        graph = GraphWriter()
        types = {"x": np.uint8, "y": np.int8} if weights is None else {"x": np.uint8}
        right = graph.op("Transpose", "y", perm=[0, 2, 1]) if transposed else "y"
        kind = "MatMulInteger" if int8 else "MatMul"
        output = graph.op(kind, "x", right if weights is None else weights)
        return graph.serialise(types if int8 else dict.fromkeys(types, np.float32), output)

    def add(both: NDArray[np.float32]) -> None:
        levels, steps = weight_levels(both[:-1]) if int8 else (both[:-1], np.ones_like(both[0]))
        terms = [steps, steps * levels.sum(axis=0), both[-1]]
        arrays[f"terms{len(graphs) - 2}"] = np.array(terms, np.float32)
        graphs.append(product(levels))

    in_bits = (config["num_attention_heads"] / width) ** 0.5 / np.log(2)
    scales = {"query": in_bits, "key": 1, "value": 1}
    graphs, arrays, norms = [product(transposed=True), product()], _embedding(tensors), []
    add(projection := arrays.pop("projection"))
    arrays["terms0"][1] = projection[:-1].sum(axis=0)  # so that a flat patch is exact
    for index in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{index}"
        dense = [
            np.hstack([layer(f"{at}.attention.attention.{name}", scales[name]) for name in scales]),
            layer(f"{at}.attention.output.dense", tensors[f"{at}.layer_scale1.lambda1"]),
            layer(f"{at}.mlp.fc1"),
            layer(f"{at}.mlp.fc2", tensors[f"{at}.layer_scale2.lambda1"]),
        ]
        hidden = dense[2].shape[1]  # the kernels do not check bounds
        sizes = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
        if hidden % width or [each[:-1].shape for each in dense] != sizes:
            raise ValueError(f"{at} has other sizes than its configuration")
        for both in dense:
            add(both)
        norms += [f"{at}.norm1", f"{at}.norm2"]
    arrays["norms"] = np.array([layer(name) for name in (*norms, "layernorm")])
    if not width == arrays["norms"].shape[2] == arrays["leading"].shape[1]:
        raise ValueError("its width is not that of its configuration")
    return graphs, arrays


def _embedding(tensors: Tensors) -> dict[str, NDArray[np.float32]]:
    """Return what makes tokens of 0..255 pixels."""
    name = "embeddings.patch_embeddings.projection"
    weight = tensors[f"{name}.weight"].transpose(0, 2, 3, 1) / PIXEL_SPREAD
    bias = tensors[f"{name}.bias"] - (weight * PIXEL_MEAN).sum(axis=(1, 2, 3))
    flat, positions = weight.reshape(len(bias), -1).T, tensors["embeddings.position_embeddings"][0]
    registers = tensors.get("embeddings.register_tokens", [positions[:0]])[0]
    return {
        "projection": np.vstack([np.pad(flat, [(0, -len(flat) % WIDTH), (0, 0)]), bias]),
        "positions": positions[1:].reshape(round(len(positions) ** 0.5), -1, len(bias)),
        "leading": np.vstack([tensors["embeddings.cls_token"][0] + positions[0], registers]),
    }
