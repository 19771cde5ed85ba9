"""Writes a graph node by node, with random weights, in the operators that exporters use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

Operand = str | int | float | list[int]


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Any] = {}
        self.product_bytes = 0
        """Of the matrices that `nodes` multiply by."""
        self._random, self._count = np.random.default_rng(0), 0

    def take_nodes(self) -> list[onnx.NodeProto]:
        nodes, self.nodes, self.product_bytes = self.nodes, [], 0
        return nodes

    def several(self, count: int, op: str, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [self._name(op) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, outputs[0], **attributes))
        return outputs

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), self._name("constant")
        self.constants[name] = array.astype("f4", copy=False) if array.dtype.kind == "f" else array
        return name

    def weight(self, *shape: int, scale: float, mean: float = 0) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) * scale + mean)

    def linear(self, x: str, rows: int, columns: int, *, bias: bool = False) -> str:
        self.product_bytes += 4 * rows * columns
        y = self("MatMul", x, self.weight(rows, columns, scale=rows**-0.5))
        return self("Add", y, self.weight(columns, scale=0.02)) if bias else y

    def size(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), axis)

    def zeros(self, rows: str, rest: Sequence[int], dtype: str) -> str:
        shape = self("Concat", self("Unsqueeze", rows, [0]), list(rest), axis=0)
        return self(
            "ConstantOfShape", shape, value=onnx.numpy_helper.from_array(np.zeros(1, dtype))
        )
