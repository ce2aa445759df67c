"""Jaxpr interpretation, so that a policy is written once in JAX and runs in NumPy or ONNX too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Literal

from steadyrl.runtime import jax_compat
from steadyrl.runtime.compiler import jit
from steadyrl.runtime.numpy_program import (
    PRIMITIVE_PARAMETERS,
    Node,
    NumpyProgram,
    OperationGraph,
    UnsupportedProgramError,
)
from steadyrl.runtime.packed_tree import PackedTree


def evaluate_jaxpr[V](
    closed_jaxpr: Any,
    operands: Sequence[V],
    create_constant: Callable[[Any, Any], V],
    apply_equation: Callable[..., Sequence[V]],
) -> list[V]:
    """Interpret a jaxpr over values of type `V`, inlining nested calls, and return its outputs.

    Args:
        create_constant: Called as `create_constant(value, dtype)` for constants and literals.
        apply_equation: Called as `apply_equation(equation, *operands)`. Returns its outputs.
    """
    jaxpr = jax_compat.get_open_jaxpr(closed_jaxpr)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for index, variable in enumerate(jaxpr.constvars):
        values[variable] = create_constant(closed_jaxpr.consts[index], variable.aval.dtype)

    def read_atom(atom: Any) -> V:
        is_literal = isinstance(atom, Literal)
        return create_constant(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read_atom(atom) for atom in equation.invars]
        outputs: Sequence[V]
        if (called_jaxpr := jax_compat.get_called_jaxpr(equation)) is not None:
            outputs = evaluate_jaxpr(called_jaxpr, inputs, create_constant, apply_equation)
        else:
            outputs = apply_equation(equation, *inputs)
        values |= zip(equation.outvars, outputs, strict=True)
    return [read_atom(atom) for atom in jaxpr.outvars]


class InferenceFunction:
    """Wraps `function(params, *arrays)`, which returns a tuple of arrays. Any array may be None."""

    def __init__(
        self, function: Callable[..., tuple[Any, ...]], compiler_options: dict[str, Any]
    ) -> None:
        self._jitted = jit(function, compiler_options=compiler_options)

    def bind(self, params: PackedTree[Any], *templates: Any) -> Callable[..., Sequence[Any]]:
        """Return a function of arrays shaped like `templates`, with `params` bound.

        It is a `NumpyProgram` if that supports the function, and is jitted otherwise.
        """
        try:
            graph = _build_graph(self._jitted.trace(params, *templates), templates)
            program = NumpyProgram(graph)
        except UnsupportedProgramError:
            return partial(self._jitted, params)
        return self.rebind(program, params)

    def rebind[F: Callable[..., Any]](self, bound: F, params: PackedTree[Any]) -> F:
        """Replace the params of a result of `bind`. A `NumpyProgram` is updated in place."""
        if not isinstance(bound, NumpyProgram):
            return partial(self._jitted, params)  # type: ignore[return-value]
        bound.load([params.flat, *params.large_leaves])
        return bound


def _build_graph(traced: Any, arguments: Sequence[Any]) -> OperationGraph:
    nodes: list[Node] = []

    def add_node(kind: str, template: Any, *operands: int, **parameters: Any) -> int:
        if not isinstance(template.dtype, np.dtype):  # a PRNG key
            raise UnsupportedProgramError
        nodes.append(Node(kind, template.shape, template.dtype, operands, parameters))
        return len(nodes) - 1

    def add_constant(value: Any, dtype: Any) -> int:
        if not isinstance(dtype, np.dtype):
            raise UnsupportedProgramError
        array = np.asarray(value, dtype)
        return add_node("constant", array, value=array)

    def add_equation(equation: Any, *operands: int) -> list[int]:
        parameters = {
            name: value for name, value in equation.params.items() if name in PRIMITIVE_PARAMETERS
        }
        kind = equation.primitive.name
        return [
            add_node(kind, output.aval, *operands, output_index=index, **parameters)
            for index, output in enumerate(equation.outvars)
        ]

    def align_indices(indices: list[int], arrays: Sequence[Any]) -> list[int | None]:
        """Insert None wherever `arrays` has None, which tracing drops."""
        iterator = iter(indices)
        return [None if array is None else next(iterator) for array in arrays]

    inputs = [add_node("input", template) for template in traced.jaxpr.in_avals]
    outputs = evaluate_jaxpr(traced.jaxpr, inputs, add_constant, add_equation)
    param_count = len(inputs) - sum(argument is not None for argument in arguments)
    return OperationGraph(
        nodes,
        inputs[:param_count],
        align_indices(inputs[param_count:], arguments),
        align_indices(outputs, traced.out_info),
    )
