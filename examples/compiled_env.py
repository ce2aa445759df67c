"""A JAX env, which steadyrl JIT-compiles together with the learner.

steadyrl train examples/compiled_env.py:Homing
"""

import jax
import jax.numpy as jnp
from gymnasium import spaces


class Homing:
    """Steer a point to the origin within 50 steps. steadyrl vectorizes this single env."""

    observation_space = spaces.Box(-10, 10, (2,))
    action_space = spaces.Box(-0.2, 0.2, (2,))

    def reset(self, key):
        position = jax.random.uniform(key, (2,), minval=-2, maxval=2)
        return (position, 0), position

    def step(self, key, state, action):
        position, step_count = state
        position = position + action + 0.01 * jax.random.normal(key, (2,))
        step_count += 1
        distance = jnp.linalg.norm(position)
        terminated, truncated = distance < 0.1, step_count >= 50
        return (position, step_count), position, -distance, terminated, truncated
