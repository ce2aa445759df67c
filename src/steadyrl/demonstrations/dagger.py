"""DAgger (Ross et al., 2011): clones a controller, then queries it in the clone's own states."""

import time
from collections.abc import Callable

import jax
import numpy as np

from steadyrl.demonstrations.dataset import Demonstrations
from steadyrl.evaluation.controller import ControlledBatch
from steadyrl.policy.policy import Policy

# The fractions of the steps in each round. The controller acts in the first, and then the clone.
ROUND_FRACTIONS = (0.4, 0.2, 0.2, 0.2)


def run_dagger(
    controlled: ControlledBatch,
    fit_policy: Callable[[Demonstrations], Policy],
    step_count: int,
    seed: int,
    deadline: float,
) -> Demonstrations:
    """Collect `step_count` labeled steps, and call `fit_policy` on all of them between rounds."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(3,)))
    parts: list[Demonstrations] = []
    collected_count = 0
    for fraction in np.cumsum(ROUND_FRACTIONS):
        policy = fit_policy(Demonstrations.concatenate(parts)) if parts else None
        while (remaining := round(fraction * step_count) - collected_count) > 0:
            parts.append(collect_episodes(controlled, policy, remaining, rng))
            collected_count += len(parts[-1].labels)
        if time.perf_counter() >= deadline:
            break
    return Demonstrations.concatenate(parts)


def collect_episodes(
    controlled: ControlledBatch, policy: Policy | None, max_steps: int, rng: np.random.Generator
) -> Demonstrations:
    """Run one episode per env, in which `policy` acts, or the controller if that is None.

    The episodes are truncated once they have `max_steps` steps in total.
    """
    batch, rows, active_rows = controlled.batch, [], []
    batch.steps_before = 0
    batch.reset(rng.integers(2**31, size=batch.size).tolist())
    controlled.reset_controllers()
    if policy:
        policy.reset(seed=int(rng.integers(2**31)))
    while max_steps > 0:
        observation = batch.observations[0]
        labels = controlled.select_actions(observation, is_applied=policy is None)
        batch.arrays.action[0] = (
            policy.act_packed(observation, batch.size, False) if policy else labels
        )
        batch.step(0)
        rollout = batch.get_rollout()._replace(valid=controlled.active[None])
        rows.append(jax.tree.map(lambda x: x[0].copy(), Demonstrations(rollout, labels[None])))
        active_rows.append(controlled.active.copy())
        max_steps -= int(controlled.active.sum())
        batch.start_next_rollout(1)
        if rollout.episode_done[0, controlled.active].all():
            break
    rows[-1].steps.truncated[:] = True
    is_active = np.stack(active_rows, 1)  # [N, T]
    episodes: Demonstrations = jax.tree.map(lambda *x: np.stack(x, 1)[is_active], *rows)
    return episodes
