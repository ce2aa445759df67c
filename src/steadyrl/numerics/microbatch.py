"""Microbatching of large batches, so that a network's activations stay in the CPU cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

MICROBATCH_SIZE = 1024  # steps
MIN_MICROBATCHES = 4  # fewer would not offset the forward pass that two loops cannot share


def map_microbatches[T, R: tuple[Any, Any]](
    function: Callable[[T], R], batch: T, valid: Array | None = None
) -> R:
    """Compute `function(batch)`, up to rounding, in microbatches of envs when on a CPU.

    Args:
        function: Must process envs independently, and return a pair of pytrees: [T, N, ...] arrays,
            and means over the valid steps.
        batch: A pytree of [T, N, ...] arrays.
        valid: Flags on the valid steps, [T, N]. None if all steps are valid.
    """
    step_count, num_envs = jax.tree.leaves(batch)[0].shape[:2]
    count = max(
        (n for n in range(1, step_count * num_envs // MICROBATCH_SIZE + 1) if num_envs % n == 0),
        default=1,
    )
    if count < MIN_MICROBATCHES:
        return function(batch)

    def split_envs(x: Array) -> Array:  # [count, T, N / count, ...]
        return x.reshape(len(x), count, num_envs // count, *x.shape[2:]).swapaxes(0, 1)

    def merge_envs(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], num_envs, *x.shape[3:])

    def map_on_cpu(batch: T) -> Any:
        per_step, means = lax.map(function, jax.tree.map(split_envs, batch))
        valid_counts = (
            jnp.ones(count, jnp.int32) if valid is None else split_envs(valid).sum((1, 2))
        )
        fractions = (valid_counts / jnp.maximum(valid_counts.sum(), 1)).astype(jnp.float32)
        mean = jax.tree.map(lambda x: jnp.tensordot(fractions, x, 1), means)
        return jax.tree.map(merge_envs, per_step), mean

    result: R = lax.platform_dependent(batch, cpu=map_on_cpu, default=function)
    return result
