"""Writes ONNX graphs node by node, with dense layers in float32 or int8."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_OPS = {"DynamicQuantizeMatMul", "FastGelu", "Gelu", "MultiHeadAttention"}

# Weights use 7 bits: on CPUs without VNNI, sums of full 8-bit products saturate, silently.
WEIGHT_LIMIT = 63


class GraphWriter:
    """Collects nodes and constants. Methods take and return the names of values."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def constant(self, value: NDArray[Any]) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(np.ascontiguousarray(value), name))
        return name

    def op(self, kind: str, *inputs: str | NDArray[Any], **options: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"{kind}{len(self._nodes)}"
        domain = RUNTIME_DOMAIN if kind in RUNTIME_OPS else ""
        self._nodes.append(onnx.helper.make_node(kind, names, [output], domain=domain, **options))
        return output

    def dense(
        self, x: str, weight: NDArray[np.float32], bias: NDArray[np.float32] | None, *, int8: bool
    ) -> str:
        """Return x · weightᵀ + bias, for a weight of shape (outputs, inputs)."""
        if not int8:
            product = self.op("MatMul", x, weight.T)
            return product if bias is None else self.op("Add", product, bias)
        scale = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-12)) / WEIGHT_LIMIT
        levels = np.rint(weight.T / scale).astype(np.int8)
        extras = () if bias is None else ("", bias)
        return self.op("DynamicQuantizeMatMul", x, levels, scale, *extras)

    def serialise(self, inputs: Mapping[str, Sequence[int | str]], output: str) -> bytes:
        """Return the model, whose float32 inputs have these names and shapes."""
        declare = onnx.helper.make_tensor_value_info
        graph = onnx.helper.make_graph(
            self._nodes,
            "backbone",
            [declare(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
            [declare(output, onnx.TensorProto.FLOAT, None)],
            self._constants,
        )
        opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        return bytes(model.SerializeToString())
