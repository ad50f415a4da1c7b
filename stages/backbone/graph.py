"""Writes ONNX graphs node by node."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

RUNTIME_DOMAIN = "com.microsoft"

# Weights use 7 bits: on CPUs without VNNI, sums of full 8-bit products saturate, silently.
WEIGHT_LIMIT = 63


def weight_levels(weights: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the levels of (input, output) weights, and each output's step."""
    steps = np.maximum(np.abs(weights).max(axis=0), np.float32(1e-12)) / WEIGHT_LIMIT
    return np.rint(weights / steps).astype(np.int8), steps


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
        domain = RUNTIME_DOMAIN if kind == "DynamicQuantizeMatMul" else ""
        self._nodes.append(onnx.helper.make_node(kind, names, [output], domain=domain, **options))
        return output

    def serialise(self, types: Mapping[str, Any], output: str) -> bytes:
        """Return the model, whose inputs have these names and NumPy types."""
        codes = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in types.values()]
        inputs = list(map(onnx.helper.make_tensor_value_info, types, codes, [None] * len(codes)))
        outputs = [onnx.helper.make_empty_tensor_value_info(output)]
        graph = onnx.helper.make_graph(self._nodes, "backbone", inputs, outputs, self._constants)
        opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        return bytes(model.SerializeToString())
