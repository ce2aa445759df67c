"""The envs that act greedily late in training, as the deployed policy will."""

from jax import Array

from steadyrl.settings import ActorCriticSettings


def find_greedy_envs(
    settings: ActorCriticSettings, progress_remaining: Array, env_index: Array
) -> Array:
    """Return a flag for each global `env_index`, [N].

    Sampling escapes cycles that trap the greedy policy, and incurs other costs than it does. Only
    every second env is greedy, or nothing would correct policy drift.
    """
    return (progress_remaining <= settings.rehearsal) & (env_index % 2 == 1)
