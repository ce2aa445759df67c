"""Optimizers that map gradients to unscaled updates. The step size is applied separately.

The trust region chooses the step size after the update direction is known.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from steadyrl.numerics.soap import Optimizer, create_soap


def make_optimizer(name: str) -> Optimizer:
    """Adam and RMSProp use the constants of Stable-Baselines3's PPO and A2C."""
    if name == "soap":
        return create_soap()
    import optax  # deferred: the import takes 0.1 s, and the default optimizer does not need it

    transformations = {
        "adam": optax.scale_by_adam(eps=1e-5),
        "rmsprop": optax.scale_by_rms(decay=0.99, eps=1e-5, eps_in_sqrt=False),
        "sgd": optax.identity(),
    }
    return Optimizer(*transformations[name])


def compute_global_norm(tree: Any) -> Array:
    return jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(tree)))


def clip_by_norm(tree: Any, norm: Array, max_norm: float) -> Any:
    """Scale `tree` down if its precomputed `norm` exceeds `max_norm`."""
    if isinstance(max_norm, float) and math.isinf(max_norm):
        return tree
    return jax.tree.map(lambda leaf: leaf * (max_norm / jnp.maximum(norm, max_norm)), tree)


def apply_updates(params: Any, updates: Any, step_size: Array) -> Any:
    return jax.tree.map(lambda param, update: param - step_size * update, params, updates)
