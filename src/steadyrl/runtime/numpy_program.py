"""A small traced function as NumPy calls on preallocated arrays. This module needs no JAX.

Dispatching a call to XLA takes longer than a small network's forward pass in NumPy. A NumPy program
also needs no compilation, and its graph can be sent to a worker.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Values = NDArray[Any]

# Estimated sizes above which XLA is faster. Above MAX_MATMUL_SIZE, OpenBLAS also starts threads.
MAX_CALLS, MAX_ELEMENTS, MAX_MATMUL_SIZE = 100, 200_000, 2**18
ALIGNMENT = 64  # bytes. Some BLAS libraries round differently on unaligned arrays.
# For narrower dtypes, NumPy and XLA round, accumulate or overflow differently.
ARITHMETIC_DTYPES = (np.bool_, np.int32, np.int64, np.float32, np.float64)
PRIMITIVE_PARAMETERS = (  # the parameters that `RULES` read
    *("axes", "axis", "broadcast_dimensions", "dimension", "dimension_numbers", "dimensions"),
    *("limit_indices", "padding_config", "permutation", "sizes", "start_indices", "strides", "y"),
)


class UnsupportedProgramError(Exception):
    """The function is too large for a `NumpyProgram`, or uses an unsupported operation."""


class Node(NamedTuple):
    """One array: an `input`, a `constant`, or a JAX primitive's result."""

    kind: str
    shape: tuple[int, ...]
    dtype: Any
    operands: tuple[int, ...]  # indices of earlier nodes
    parameters: dict[str, Any]  # includes `output_index`, among the primitive's outputs


class OperationGraph(NamedTuple):
    """The traced `function(params, *arguments)`.

    `params`, `arguments` and `results` index `nodes`. An argument or a result may be None.
    """

    nodes: list[Node]
    params: list[int]
    arguments: list[int | None]
    results: list[int | None]


class NumpyProgram:
    """Runs an `OperationGraph`. Not thread-safe: each call overwrites the previous results."""

    def __init__(self, graph: OperationGraph) -> None:
        self.graph = graph
        self._element_count = 0
        self._calls: list[Callable[[], object]] = []
        arrays: list[Values] = []
        for node in graph.nodes:
            rule = RULES.get(node.kind) if math.prod(node.shape) else RULES["input"]
            is_pixel_view = node.dtype == np.uint8 and node.kind in _DATA_MOVEMENT_KINDS
            if rule is None or not (node.dtype in ARITHMETIC_DTYPES or is_pixel_view):
                raise UnsupportedProgramError
            arrays.append(rule(self, node, *(arrays[index] for index in node.operands)))
        self.params = [arrays[index] for index in graph.params]
        self._arguments, self._results = (
            [None if index is None else arrays[index] for index in indices]
            for indices in (graph.arguments, graph.results)
        )

    def load(self, params: Sequence[Any]) -> None:
        """Copy `params` into the program's buffers."""
        for buffer, value in zip(self.params, params, strict=True):
            buffer[...] = value

    @np.errstate(all="ignore")  # as in compiled code
    def __call__(self, *arguments: Any) -> list[Any]:
        for buffer, value in zip(self._arguments, arguments, strict=True):
            if buffer is not None:
                buffer[...] = value
        for call in self._calls:
            call()
        return self._results

    def record(self, function: Callable[..., Any], *operands: Any, out: Values) -> Values:
        """Append `function(*operands, out=out)` to the program, and return `out`."""
        self._calls.append(partial(function, *operands, out=out))
        self._element_count += out.size
        if len(self._calls) > MAX_CALLS or self._element_count > MAX_ELEMENTS:
            raise UnsupportedProgramError
        return out


def _allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Values:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % ALIGNMENT)


def _allocate_result(node: Node) -> Values:
    return _allocate_aligned(node.shape, node.dtype)


def _assign(x: Values, *, out: Values) -> None:
    out[...] = x


def _assign_where(x: Values, condition: Values, *, out: Values) -> None:
    np.copyto(out, x, where=condition)


def _create_elementwise_rule(function: Any) -> Callable[..., Values]:
    def apply_ufunc(program: NumpyProgram, node: Node, *operands: Values) -> Values:
        if function is np.divide and node.dtype.kind != "f":
            raise UnsupportedProgramError
        return program.record(function, *operands, out=_allocate_result(node))

    return apply_ufunc


def _convert_dtype(program: NumpyProgram, node: Node, x: Values) -> Values:
    if x.dtype.kind == "f" and node.dtype.kind in "iu":  # on overflow, only XLA saturates
        raise UnsupportedProgramError
    return x if x.dtype == node.dtype else program.record(_assign, x, out=_allocate_result(node))


def _apply_reshape(program: NumpyProgram, node: Node, x: Values) -> Values:
    if node.kind == "reshape" and node.parameters["dimensions"]:
        raise UnsupportedProgramError
    try:
        return x.reshape(node.shape, copy=False)
    except ValueError:  # no view has that shape
        return program.record(_assign, x, out=_allocate_aligned(x.shape, x.dtype)).reshape(
            node.shape
        )


def _apply_broadcast(program: NumpyProgram, node: Node, x: Values) -> Values:
    operand_axes = node.parameters["broadcast_dimensions"]
    x = x.transpose(np.argsort(operand_axes))
    aligned = np.expand_dims(
        x, [axis for axis in range(len(node.shape)) if axis not in operand_axes]
    )
    return np.broadcast_to(aligned, node.shape)


def _apply_slice(program: NumpyProgram, node: Node, x: Values) -> Values:
    parameters = node.parameters
    strides = parameters["strides"] or [1] * x.ndim
    index: Any = [
        *map(slice, parameters["start_indices"], parameters["limit_indices"], strides, strict=True)
    ]
    part: Values = x[*index, ...]
    return part


def _apply_pad(program: NumpyProgram, node: Node, x: Values, padding_value: Values) -> Values:
    padding = node.parameters["padding_config"]
    if any(low or high < 0 or interior for low, high, interior in padding):
        raise UnsupportedProgramError
    if x.shape == node.shape:
        return x
    out = program.record(_assign, padding_value, out=_allocate_result(node))
    program.record(_assign, x, out=out[tuple(map(slice, x.shape))])
    return out


def _apply_split(program: NumpyProgram, node: Node, x: Values) -> Values:
    parameters = node.parameters
    part: Values = np.split(x, np.cumsum(parameters["sizes"]), parameters["axis"])[
        parameters["output_index"]
    ]
    return part


def _apply_concatenate(program: NumpyProgram, node: Node, *parts: Values) -> Values:
    nonempty = [part for part in parts if part.size]
    if len(nonempty) == 1:
        return nonempty[0]
    return program.record(
        np.concatenate, nonempty, node.parameters["dimension"], out=_allocate_result(node)
    )


def _apply_select(program: NumpyProgram, node: Node, condition: Values, *cases: Values) -> Values:
    if condition.dtype != np.bool_:
        raise UnsupportedProgramError
    out = program.record(_assign, cases[0], out=_allocate_result(node))
    return program.record(_assign_where, cases[1], condition, out=out)


def _apply_matmul(program: NumpyProgram, node: Node, left: Values, right: Values) -> Values:
    is_matmul = node.parameters["dimension_numbers"] == (((1,), (0,)), ((), ())) and right.ndim < 3
    has_same_dtype = left.dtype == right.dtype == node.dtype
    if (
        not (is_matmul and has_same_dtype and left.ndim == 2)
        or len(left) * right.size > MAX_MATMUL_SIZE
    ):
        raise UnsupportedProgramError
    return program.record(left.dot, right, out=_allocate_result(node))


def _apply_sum(program: NumpyProgram, node: Node, x: Values) -> Values:
    axes = node.parameters["axes"]
    if x.ndim == 2 and axes == (1,) and x.dtype == node.dtype:  # faster than `np.sum`
        ones = _allocate_aligned(x.shape[1:], x.dtype)
        ones.fill(1)
        return program.record(x.dot, ones, out=_allocate_result(node))
    return program.record(np.add.reduce, x, axes, out=_allocate_result(node))


def _apply_argmax(program: NumpyProgram, node: Node, x: Values) -> Values:
    return program.record(
        x.argmax, *node.parameters["axes"], out=_allocate_aligned(node.shape, np.intp)
    )


def _apply_integer_pow(program: NumpyProgram, node: Node, x: Values) -> Values:
    if node.parameters["y"] != 2:
        raise UnsupportedProgramError
    return program.record(np.square, x, out=_allocate_result(node))


def _apply_rsqrt(program: NumpyProgram, node: Node, x: Values) -> Values:
    root = program.record(np.sqrt, x, out=_allocate_result(node))
    return program.record(np.reciprocal, root, out=root)


def _apply_logistic(program: NumpyProgram, node: Node, x: Values) -> Values:
    out = program.record(np.negative, x, out=_allocate_result(node))
    program.record(np.exp, out, out=out)
    program.record(np.add, out, np.ones((), out.dtype), out=out)
    return program.record(np.reciprocal, out, out=out)


_UFUNCS = {
    **{name: name for name in ("abs", "add", "exp", "log", "sqrt", "square", "tanh")},
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
    **{"max": "maximum", "min": "minimum", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}

_DATA_MOVEMENT_KINDS = (
    *("input", "constant", "optimization_barrier", "transpose", "reshape", "squeeze"),
    *("broadcast_in_dim", "slice", "split", "pad", "concatenate", "convert_element_type"),
)
# `rule(program, node, *operands)` returns the node's array: a view, or a recorded call's output.
RULES: dict[str, Callable[..., Values]] = {
    **{kind: _create_elementwise_rule(getattr(np, name)) for kind, name in _UFUNCS.items()},
    "input": lambda program, node, *_: _allocate_result(node),
    "constant": lambda program, node: node.parameters["value"],
    "optimization_barrier": lambda program, node, *operands: operands[
        node.parameters["output_index"]
    ],
    "transpose": lambda program, node, x: x.transpose(node.parameters["permutation"]),
    "convert_element_type": _convert_dtype,
    "reshape": _apply_reshape,
    "squeeze": _apply_reshape,
    "broadcast_in_dim": _apply_broadcast,
    "slice": _apply_slice,
    "split": _apply_split,
    "pad": _apply_pad,
    "concatenate": _apply_concatenate,
    "select_n": _apply_select,
    "dot_general": _apply_matmul,
    "reduce_sum": _apply_sum,
    "argmax": _apply_argmax,
    "integer_pow": _apply_integer_pow,
    "rsqrt": _apply_rsqrt,
    "logistic": _apply_logistic,
}
