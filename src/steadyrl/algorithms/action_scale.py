"""Updates of a Gaussian policy that work whatever fraction of the action bounds is useful."""

import jax.numpy as jnp
from jax import Array

from steadyrl.policy.torso import Layers

# Multiplies the actor's learning rate. It matches the optimizer's mean step where the gradient is
# mostly noise, as it is once the standard deviation suits the task.
LOG_STD_STEP_SCALE = 16.0
FULL_STEP_STD = 0.1  # in half-widths of the action bounds


def adapt_actor_updates(
    updates: Layers, gradients: Layers, actor: Layers, is_warming_up: Array
) -> Layers:
    """Return the actor's `updates` with steps in units of its standard deviation.

    The optimizer normalizes each step, so `log_std` would change no faster when exploration noise
    dominates the return. Its plain gradient is also its natural gradient, and is large exactly
    then. The mean's step shrinks with a small standard deviation, because the trust region would
    otherwise shrink the step of every other parameter too.

    `log_std` keeps the optimizer's slow steps if `is_warming_up`. A cost on actions would
    otherwise end exploration before it has found a rare reward.
    """
    natural_step = LOG_STD_STEP_SCALE * gradients["log_std"].clip(-1, 1)
    mean_scale = jnp.minimum(jnp.exp(actor["log_std"]) / FULL_STEP_STD, 1.0)  # [1, C]
    return updates | {
        "log_std": jnp.where(is_warming_up, updates["log_std"], natural_step),
        "head": updates["head"].at[:, : mean_scale.shape[1]].multiply(mean_scale),
    }
