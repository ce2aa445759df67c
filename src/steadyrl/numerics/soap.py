"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

Matrices of equal shape are stacked into a group and updated together. S is the size of a group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.numerics.statistics import TINY

# By axis of a group. Preconditioning an axis of size n costs O(n^2) per step and O(n^3) per basis
# refresh. Rows (axis 1) are a layer's inputs, and matter more than columns (axis 2).
MAX_PRECONDITIONED_SIZE = {1: 300, 2: 128}
# Bases start as the identity, and need a few iterations to find the eigenvectors.
INITIAL_REFRESH_COUNT = 4


class Optimizer(NamedTuple):
    """The interface of Optax's `GradientTransformation`."""

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, Any]]


class Preconditioner(NamedTuple):
    covariance: Array  # [S, n, n]
    basis: Array  # [S, n, n], an estimated eigenvector in each column


class MatrixGroupState(NamedTuple):
    momentum: Array  # [S, rows, columns], in the eigenbasis
    second_moment: Array  # [S, rows, columns], in the eigenbasis
    left: Preconditioner | None
    right: Preconditioner | None

    def rotate(self, x: Array) -> Array:
        x = self.left.basis.mT @ x if self.left else x
        return x @ self.right.basis if self.right else x

    def rotate_back(self, x: Array) -> Array:
        x = self.left.basis @ x if self.left else x
        return x @ self.right.basis.mT if self.right else x


class SoapState(NamedTuple):
    step_count: Array
    groups: list[MatrixGroupState]


def create_soap(beta1: float = 0.5, beta2: float = 0.99, refresh_interval: int = 25) -> Optimizer:
    """Create a SOAP optimizer whose updates have elements of about unit magnitude.

    The first update is zero, since the first gradient only initializes the eigenbases.
    """

    def init(params: Any) -> SoapState:
        groups = [
            MatrixGroupState(
                jnp.zeros_like(x),
                jnp.zeros_like(x),
                _create_preconditioner(x, 1),
                _create_preconditioner(x, 2),
            )
            for x in _stack_groups(params)
        ]
        return SoapState(jnp.zeros((), jnp.int32), groups)

    def update_covariance(preconditioner: Preconditioner | None, x: Array) -> Preconditioner | None:
        if preconditioner is None:
            return None
        return preconditioner._replace(covariance=beta2 * preconditioner.covariance + x @ x.mT)

    def update(gradients: Any, state: SoapState, _: Any = None) -> tuple[Any, SoapState]:
        step = jnp.maximum(state.step_count, 1)
        groups, updates = [], []
        for group, gradient in zip(state.groups, _stack_groups(gradients), strict=True):
            rotated = jnp.where(state.step_count > 0, group.rotate(gradient), 0.0)
            momentum = beta1 * group.momentum + (1 - beta1) * rotated
            second_moment = beta2 * group.second_moment + (1 - beta2) * rotated**2
            rotated_update = (
                momentum / (1 - beta1**step) / (jnp.sqrt(second_moment / (1 - beta2**step)) + 1e-8)
            )
            updates.append(group.rotate_back(rotated_update))
            left = update_covariance(group.left, gradient)
            right = update_covariance(group.right, gradient.mT)
            groups.append(MatrixGroupState(momentum, second_moment, left, right))
        groups = lax.cond(
            (state.step_count < INITIAL_REFRESH_COUNT) | (state.step_count % refresh_interval == 0),
            lambda: [_refresh_bases(group) for group in groups],
            lambda: groups,
        )
        return _unstack_groups(updates, gradients), SoapState(state.step_count + 1, groups)

    return Optimizer(init, update)


def _create_preconditioner(stacked: Array, axis: int) -> Preconditioner | None:
    size = stacked.shape[axis]
    if not 1 < size <= MAX_PRECONDITIONED_SIZE[axis]:
        return None
    identity = jnp.broadcast_to(jnp.eye(size, dtype=stacked.dtype), (len(stacked), size, size))
    return Preconditioner(jnp.zeros_like(identity), identity)


def _refresh_bases(group: MatrixGroupState) -> MatrixGroupState:
    """Advance each basis by one power iteration, and rotate both moments into the new bases."""
    momentum, second_moment, left, right = group
    if left:
        left, rotation = _run_power_iteration(left)
        momentum, second_moment = rotation.mT @ momentum, rotation.mT**2 @ second_moment
    if right:
        right, rotation = _run_power_iteration(right)
        momentum, second_moment = momentum @ rotation, second_moment @ rotation**2
    return MatrixGroupState(momentum, second_moment, left, right)


def _run_power_iteration(preconditioner: Preconditioner) -> tuple[Preconditioner, Array]:
    """Return the preconditioner with its new basis, and that basis in the old coordinates."""
    covariance, basis = preconditioner
    scale = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None] / basis.shape[1]
    # The ridge term preserves the basis vectors in which every gradient so far was zero.
    product = covariance @ basis / (scale + TINY) + 1e-6 * basis
    # One matrix at a time: batched calls wait on XLA's CPU threads, and two can deadlock them.
    new_basis = jnp.stack([jnp.linalg.qr(matrix)[0] for matrix in product])
    return Preconditioner(covariance, new_basis), basis.mT @ new_basis


def _group_by_shape(leaves: list[Array]) -> list[list[int]]:
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, leaf in enumerate(leaves):
        by_shape.setdefault(leaf.shape, []).append(index)
    return list(by_shape.values())


def _stack_groups(tree: Any) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    matrices = [leaf.reshape(len(leaf) if leaf.ndim > 1 else 1, -1) for leaf in leaves]
    return [
        jnp.stack([matrices[index] for index in indices]) for indices in _group_by_shape(leaves)
    ]


def _unstack_groups(arrays: list[Array], template: Any) -> Any:
    leaves, treedef = jax.tree.flatten(template)
    for indices, stacked in zip(_group_by_shape(leaves), arrays, strict=True):
        for row, index in enumerate(indices):
            leaves[index] = stacked[row].reshape(leaves[index].shape)
    return jax.tree.unflatten(treedef, leaves)
