"""Translate JAX functions to ONNX nodes, so that policy inference is implemented only once.

A rule takes the graph, one equation of a jaxpr and the names of its operands. It returns the name
of the result, or a list of names. To support another primitive, add its rule to `RULES`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from steadyrl.errors import SteadyError
from steadyrl.exporting.graph import BATCH, Graph
from steadyrl.runtime.jaxpr import evaluate_jaxpr

type Equation = Any
type Rule = Callable[..., str | list[str]]


def translate_function(
    graph: Graph, function: Callable[..., Any], operands: Sequence[tuple[str, Sequence[int], Any]]
) -> list[str]:
    """Add the nodes that compute `function`, and return the names of its results.

    Args:
        function: A function of batched arrays.
        operands: The name, the shape without the batch axis, and the dtype of each argument.
    """

    # Traced for one row and vmapped, because JAX lowers slices of a symbolic shape to gathers.
    def apply_to_row(*rows: Any) -> list[Any]:
        return [x[0] for x in jax.tree.leaves(function(*(row[None] for row in rows)))]

    names, arrays = [], []
    for name, shape, dtype in operands:
        traced_dtype = jax.dtypes.canonicalize_dtype(dtype)
        names.append(graph.cast(name, traced_dtype))
        arrays.append(jax.ShapeDtypeStruct((BATCH, *shape), traced_dtype))

    def apply_rule(equation: Equation, *operands: str) -> list[str]:
        rule = RULES.get(equation.primitive.name) or _raise_unsupported(equation)
        result = rule(graph, equation, *operands)
        return [result] if isinstance(result, str) else result

    return evaluate_jaxpr(
        jax.make_jaxpr(jax.vmap(apply_to_row))(*arrays), names, graph.add_constant, apply_rule
    )


def _raise_unsupported(equation: Equation, detail: str = "") -> NoReturn:
    raise SteadyError(
        f"This policy uses JAX's `{equation.primitive.name}`{detail}, which steadyrl cannot "
        "translate to ONNX. Write the torso without it, or deploy with steadyrl.load."
    )


def _get_operand_shape(equation: Equation, operand: int = 0) -> tuple[Any, ...]:
    return tuple(equation.invars[operand].aval.shape)


def _get_output_type(equation: Equation) -> Any:
    """Return the abstract value of the first output, which has its shape and dtype."""
    return equation.outvars[0].aval


def _add_scalar(graph: Graph, equation: Equation, value: float) -> str:
    return graph.add_constant(value, _get_output_type(equation).dtype)


def _create_direct_rule(op_type: str) -> Rule:
    return lambda graph, _, *operands: graph.add_node(op_type, *operands)


def _create_logical_rule(op_type: str) -> Rule:
    def translate_equation(graph: Graph, equation: Equation, *operands: str) -> str:
        is_boolean = _get_output_type(equation).dtype == np.bool_
        return graph.add_node(op_type if is_boolean else f"Bitwise{op_type}", *operands)

    return translate_equation


def _create_reduce_rule(op_type: str) -> Rule:
    def translate_equation(graph: Graph, equation: Equation, x: str) -> str:
        axes = graph.add_integers(equation.params["axes"])
        return graph.add_node(op_type, x, axes, keepdims=0, noop_with_empty_axes=1)

    return translate_equation


def _create_arg_reduce_rule(op_type: str) -> Rule:
    def translate_equation(graph: Graph, equation: Equation, x: str) -> str:
        index = graph.add_node(op_type, x, axis=equation.params["axes"][0], keepdims=0)
        return graph.cast(index, _get_output_type(equation).dtype)

    return translate_equation


def _translate_select(graph: Graph, equation: Equation, condition: str, *cases: str) -> str:
    if equation.invars[0].aval.dtype != np.bool_:
        _raise_unsupported(equation, " with an integer selector")
    return graph.add_node("Where", condition, *reversed(cases))


def _translate_broadcast(graph: Graph, equation: Equation, x: str) -> str:
    shape = _get_output_type(equation).shape
    sizes = dict(
        zip(equation.params["broadcast_dimensions"], _get_operand_shape(equation), strict=True)
    )
    aligned_shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, aligned_shape)
    return x if aligned_shape == shape else graph.expand(x, shape)


def _translate_iota(graph: Graph, equation: Equation) -> str:
    result, axis = _get_output_type(equation), equation.params["dimension"]
    indices = np.arange(result.shape[axis]).reshape(-1, *[1] * (result.ndim - axis - 1))
    return graph.expand(graph.add_constant(indices, result.dtype), result.shape)


def _translate_slice(graph: Graph, equation: Equation, x: str) -> str:
    params, shape = equation.params, _get_operand_shape(equation)
    steps = params["strides"] or [1] * len(shape)
    bounds = enumerate(zip(params["start_indices"], params["limit_indices"], steps, strict=True))
    ranges = {axis: bound for axis, bound in bounds if bound != (0, shape[axis], 1)}
    return graph.slice(x, ranges)


def _translate_reverse(graph: Graph, equation: Equation, x: str) -> str:
    shape, axes = _get_operand_shape(equation), equation.params["dimensions"]
    return graph.slice(x, {axis: (-1, -shape[axis] - 1, -1) for axis in axes})


def _translate_split(graph: Graph, equation: Equation, x: str) -> list[str]:
    edges = itertools.pairwise(itertools.accumulate(equation.params["sizes"], initial=0))
    return [graph.slice(x, {equation.params["axis"]: (*edge, 1)}) for edge in edges]


def _translate_concatenate(graph: Graph, equation: Equation, *parts: str) -> str:
    axis = equation.params["dimension"]
    nonempty = [part for i, part in enumerate(parts) if _get_operand_shape(equation, i)[axis] != 0]
    return graph.add_node("Concat", *(nonempty or parts), axis=axis)


def _translate_stack(graph: Graph, equation: Equation, *parts: str) -> str:
    axis = equation.params["axis"]
    expanded = (graph.add_node("Unsqueeze", part, graph.add_integers([axis])) for part in parts)
    return graph.add_node("Concat", *expanded, axis=axis)


def _translate_unstack(graph: Graph, equation: Equation, x: str) -> list[str]:
    indices = (graph.add_constant(index, np.int64) for index in range(len(equation.outvars)))
    return [graph.add_node("Gather", x, index, axis=equation.params["axis"]) for index in indices]


def _translate_pad(graph: Graph, equation: Equation, x: str, value: str) -> str:
    before, after, interior = zip(*equation.params["padding_config"], strict=True)
    if any(interior):
        _raise_unsupported(equation, " with interior padding")
    return graph.add_node("Pad", x, graph.add_integers(before + after), value)


def _add_transpose(graph: Graph, x: str, order: Sequence[int]) -> str:
    order = [int(axis) for axis in order]
    return x if order == sorted(order) else graph.add_node("Transpose", x, perm=order)


def _translate_reshape(graph: Graph, equation: Equation, x: str) -> str:
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return graph.reshape(_add_transpose(graph, x, order or ()), _get_output_type(equation).shape)


def _translate_gather(graph: Graph, equation: Equation, table: str, rows: str) -> str:
    """Support only an embedding lookup: a gather of whole rows of a matrix."""
    params, shape, result = (
        equation.params,
        _get_operand_shape(equation),
        _get_output_type(equation),
    )
    dimension_numbers = params["dimension_numbers"]
    axes = (
        dimension_numbers.start_index_map,
        dimension_numbers.collapsed_slice_dims,
        dimension_numbers.offset_dims,
    )
    if axes != ((0,), (0,), (result.ndim - 1,)) or params["slice_sizes"] != (1, *shape[1:]):
        _raise_unsupported(equation, " (indexing by an array)")
    index_bounds = (
        graph.add_constant(end, equation.invars[1].aval.dtype) for end in (0, shape[0] - 1)
    )
    return graph.reshape(
        graph.add_node("Gather", table, graph.add_node("Clip", rows, *index_bounds)), result.shape
    )


def _translate_dot(graph: Graph, equation: Equation, *operands: str) -> str:
    """Express any contraction as [batch, left, contracted] @ [batch, contracted, right]."""
    contracting_axes, batch_axes = equation.params["dimension_numbers"]
    matrices = []
    for operand_index, x in enumerate(operands):
        shape = _get_operand_shape(equation, operand_index)
        contracted, batched = contracting_axes[operand_index], batch_axes[operand_index]
        free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batched)]
        groups = [free, contracted] if operand_index == 0 else [contracted, free]
        if batched:
            groups = [batched, *groups]
        x = _add_transpose(
            graph, graph.cast(x, _get_output_type(equation).dtype), [*itertools.chain(*groups)]
        )
        matrices.append(
            graph.reshape(x, [math.prod(shape[axis] for axis in group) for group in groups])
        )
    return graph.reshape(graph.add_node("MatMul", *matrices), _get_output_type(equation).shape)


def _translate_convolution(graph: Graph, equation: Equation, image: str, kernel: str) -> str:
    params = equation.params
    if max(*params["lhs_dilation"], params["batch_group_count"]) > 1:
        _raise_unsupported(equation, " (transposed convolution)")
    image_order, kernel_order, result_order = params["dimension_numbers"]
    result = graph.add_node(
        "Conv",
        _add_transpose(graph, image, image_order),
        _add_transpose(graph, kernel, kernel_order),
        strides=params["window_strides"],
        pads=np.ravel(params["padding"], "F").tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _add_transpose(graph, result, np.argsort(result_order).tolist())


def _create_pooling_rule(op_type: str, identity: float) -> Rule:
    """Pool by combining one shifted slice per window offset, which works along any axes."""

    def translate_equation(graph: Graph, equation: Equation, x: str) -> str:
        params, shape = equation.params, _get_output_type(equation).shape
        if max(*params["base_dilation"], *params["window_dilation"]) > 1:
            _raise_unsupported(equation, " with dilation")
        padding = graph.add_integers(np.ravel(params["padding"], "F").tolist())
        x = graph.add_node("Pad", x, padding, _add_scalar(graph, equation, identity))
        window, strides = params["window_dimensions"], params["window_strides"]
        axes = [axis for axis in range(len(shape)) if window[axis] * strides[axis] > 1]
        shifted = (
            {
                axis: (offset[axis], offset[axis] + shape[axis] * strides[axis], strides[axis])
                for axis in axes
            }
            for offset in np.ndindex(window)
        )
        return graph.add_node(op_type, *(graph.slice(x, ranges) for ranges in shifted))

    return translate_equation


_SAME_NAME_PRIMITIVES = (
    "abs add ceil cos div erf exp floor log max min mul neg pow round sign sin sinh sqrt sub tanh"
)

RULES: dict[str, Rule] = {
    **{name: _create_direct_rule(name.title()) for name in _SAME_NAME_PRIMITIVES.split()},
    **{name: _create_logical_rule(name.title()) for name in ("and", "or", "xor", "not")},
    **{
        f"reduce_{name}": _create_reduce_rule(f"Reduce{name.title()}")
        for name in ("sum", "prod", "max", "min")
    },
    **dict.fromkeys(
        ("copy", "stop_gradient", "optimization_barrier"), lambda graph, equation, x: x
    ),
    **dict.fromkeys(("reshape", "squeeze"), _translate_reshape),
    "gather": _translate_gather,
    "logistic": _create_direct_rule("Sigmoid"),
    "eq": _create_direct_rule("Equal"),
    "lt": _create_direct_rule("Less"),
    "le": _create_direct_rule("LessOrEqual"),
    "gt": _create_direct_rule("Greater"),
    "ge": _create_direct_rule("GreaterOrEqual"),
    "ne": lambda graph, equation, x, y: graph.add_node("Not", graph.add_node("Equal", x, y)),
    "square": lambda graph, equation, x: graph.add_node("Mul", x, x),
    "integer_pow": lambda graph, equation, x: graph.add_node(
        "Pow", x, _add_scalar(graph, equation, equation.params["y"])
    ),
    "rsqrt": lambda graph, equation, x: graph.add_node("Reciprocal", graph.add_node("Sqrt", x)),
    "log1p": lambda graph, equation, x: graph.add_node(
        "Log", graph.add_node("Add", x, _add_scalar(graph, equation, 1))
    ),
    "expm1": lambda graph, equation, x: graph.add_node(
        "Sub", graph.add_node("Exp", x), _add_scalar(graph, equation, 1)
    ),
    "erfc": lambda graph, equation, x: graph.add_node(
        "Sub", _add_scalar(graph, equation, 1), graph.add_node("Erf", x)
    ),
    "clamp": lambda graph, equation, low, x, high: graph.add_node(
        "Min", graph.add_node("Max", x, low), high
    ),
    "convert_element_type": lambda graph, equation, x: graph.cast(
        x, _get_output_type(equation).dtype
    ),
    "transpose": lambda graph, equation, x: _add_transpose(
        graph, x, equation.params["permutation"]
    ),
    "tile": lambda graph, equation, x: graph.add_node(
        "Tile", x, graph.add_integers(equation.params["reps"])
    ),
    "argmax": _create_arg_reduce_rule("ArgMax"),
    "argmin": _create_arg_reduce_rule("ArgMin"),
    "select_n": _translate_select,
    "broadcast_in_dim": _translate_broadcast,
    "iota": _translate_iota,
    "slice": _translate_slice,
    "rev": _translate_reverse,
    "split": _translate_split,
    "concatenate": _translate_concatenate,
    "stack": _translate_stack,
    "unstack": _translate_unstack,
    "pad": _translate_pad,
    "dot_general": _translate_dot,
    "conv_general_dilated": _translate_convolution,
    "reduce_window_max": _create_pooling_rule("Max", -math.inf),
    "reduce_window_sum": _create_pooling_rule("Sum", 0),
}
