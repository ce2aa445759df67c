"""An ONNX graph under construction, in which each value is identified by its name."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
# Symbolic, so that one graph supports any batch size.
(BATCH,) = jax.export.symbolic_shape("batch")
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._axes_by_symbol: dict[str, tuple[str, int]] = {}  # an input and its axis of that size

    def add_input(self, name: str, shape: Sequence[int], dtype: Any) -> str:
        """Declare an input of shape [batch, *shape]."""
        self.inputs.append(_create_value_info(name, shape, dtype))
        for axis, size in enumerate((BATCH, *shape)):
            self._axes_by_symbol.setdefault(str(size), (name, axis))
        return name

    def add_output(self, name: str, shape: Sequence[int], dtype: Any, value: str) -> None:
        """Declare an output of shape [batch, *shape], and cast `value` to it."""
        self.outputs.append(_create_value_info(name, shape, dtype))
        self.nodes.append(helper.make_node("Cast", [value], [name], to=_to_onnx_type(dtype)))

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_constant(self, value: Any, dtype: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_integers(self, sizes: Sequence[Any]) -> str:
        """Add an int64 vector. Each entry is an integer, or a polynomial in the inputs' sizes."""
        if not any(map(_is_symbolic, sizes)):
            return self.add_constant(sizes, np.int64)
        entries = (self._add_size(ast.parse(str(size), mode="eval").body) for size in sizes)
        return self.add_node("Concat", *entries, axis=0)

    def _add_size(self, expression: ast.expr) -> str:
        match expression:
            case ast.Name(symbol):
                name, axis = self._axes_by_symbol[symbol]
                return self.add_node("Shape", name, start=axis, end=axis + 1)
            case ast.BinOp(left, operator, right):
                return self.add_node(
                    _OPERATORS[type(operator)], *map(self._add_size, (left, right))
                )
        return self.add_constant([ast.literal_eval(expression)], np.int64)

    def cast(self, value: str, dtype: Any) -> str:
        return self.add_node("Cast", value, to=_to_onnx_type(dtype))

    def reshape(self, value: str, shape: Sequence[Any]) -> str:
        if all(_is_batch_multiple(size) if _is_symbolic(size) else size > 0 for size in shape):
            # Runtimes optimize constant shapes best.
            shape = [-1 if _is_symbolic(size) else size for size in shape]
        return self.add_node("Reshape", value, self.add_integers(shape), allowzero=1)

    def expand(self, value: str, shape: Sequence[Any]) -> str:
        return self.add_node("Expand", value, self.add_integers(shape))

    def slice(self, value: str, ranges: Mapping[int, tuple[Any, Any, int]]) -> str:
        """Slice `value` by `ranges`, which maps each axis to a start, a stop and a step."""
        if not ranges:
            return value
        starts, stops, steps = zip(*ranges.values(), strict=True)
        return self.add_node(
            "Slice", value, *map(self.add_integers, (starts, stops, [*ranges], steps))
        )

    def build_model(
        self, metadata: dict[str, str], retained_values: Sequence[str] = ()
    ) -> onnx.ModelProto:
        """Return the model, without nodes that no output or `retained_values` depends on."""
        needed, nodes = {output.name for output in self.outputs} | set(retained_values), []
        for node in reversed(self.nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        constants = [constant for constant in self.constants if constant.name in needed]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes[::-1], "policy", self.inputs, self.outputs, constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="steadyrl",
        )
        helper.set_model_props(model, metadata)
        onnx.checker.check_model(model, full_check=True)
        return model


def create_symbolic_size(name: str) -> Any:
    """Return a size, such as a number of entities, that an input's axis sets at run time."""
    return jax.export.symbolic_shape(name, scope=BATCH.scope)[0]  # type: ignore[union-attr]


def _is_symbolic(size: Any) -> bool:
    return bool(jax.export.is_symbolic_dim(size))


def _is_batch_multiple(size: Any) -> bool:
    return bool(re.fullmatch(rf"(\d+\*)?{BATCH}", str(size)))


def _to_onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _create_value_info(name: str, shape: Sequence[int], dtype: Any) -> onnx.ValueInfoProto:
    sizes = [str(size) if _is_symbolic(size) else int(size) for size in (BATCH, *shape)]
    return helper.make_tensor_value_info(name, _to_onnx_type(dtype), sizes)
