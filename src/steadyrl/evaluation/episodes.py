"""Runs evaluation episodes, on seeds that training never uses."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyrl.envs.batch import EnvBatch, EpisodeResults
from steadyrl.evaluation.result import Evaluation

if TYPE_CHECKING:
    from steadyrl.policy.policy import Policy

MAX_EVAL_ENVS = 10


def count_eval_envs(episodes: int, num_envs: int) -> int:
    """Return the number of evaluation envs for a run that trains on `num_envs`.

    An env may have an instance limit, so evaluation opens about as many as training.
    """
    return 1 if num_envs == 1 else min(MAX_EVAL_ENVS, episodes, 2 * num_envs)


def run_episodes(
    batch: EnvBatch,
    select_action: Callable[[Any], Any],
    reset_policy: Callable[[Any], None],
    episodes: int,
    seed: int,
    max_steps: int,
    deterministic: bool = False,
    first_episode: int = 0,
    run_episode_batch: Callable[[list[int], int, float], EpisodeResults | None] | None = None,
    deadline: float = math.inf,
) -> Evaluation:
    """Run `episodes` episodes, in batches of exactly one episode per env.

    One episode per env avoids a bias toward short episodes. The seed of episode i does not
    depend on the number of envs.

    Args:
        select_action: Maps a batch of observations to actions.
        reset_policy: Called with the mask of the envs whose episodes restart, or None for all.
        deterministic: Only recorded in the result.
        first_episode: The index of the first episode in the seed sequence.
        run_episode_batch: A fast path, called with `(seeds, max_steps, deadline)`. It runs a whole
            episode batch without `select_action`, or returns None if it cannot.
        deadline: A `time.perf_counter` value. An episode batch that it truncates is discarded,
            unless it is the only one.
    """
    seed_sequence = np.random.SeedSequence(seed, spawn_key=(2,))
    seeds = seed_sequence.generate_state(first_episode + episodes + batch.size)[first_episode:] // 2
    evaluation = Evaluation((), (), deterministic, 0, max_steps)
    for offset in range(0, episodes, batch.size):
        batch_seeds = seeds[offset : offset + batch.size].tolist()
        count = min(batch.size, episodes - offset)
        results = run_episode_batch(batch_seeds, max_steps, deadline) if run_episode_batch else None
        if results is None:
            results = _step_episode_batch(
                batch, select_action, reset_policy, batch_seeds, count, max_steps, deadline
            )
        returns, lengths, done = (tuple(x[:count].tolist()) for x in results[:3])
        infos = tuple(results.infos[:count])
        timed_out = bool((~results.done & (results.length < max_steps))[:count].any())
        sums = zip(batch.spaces.info_keys, results.info_sums[:count].T.tolist(), strict=True)
        batch_result = Evaluation(
            returns,
            lengths,
            deterministic,
            done.count(False),
            max_steps,
            infos,
            timed_out,
            info_sums={key: tuple(values) for key, values in sums},
        )
        if not (timed_out and evaluation.returns):
            evaluation = evaluation.concatenate(batch_result)
        if time.perf_counter() >= deadline:
            break
    return evaluation


def _step_episode_batch(
    batch: EnvBatch,
    select_action: Callable[[Any], Any],
    reset_policy: Callable[[Any], None],
    seeds: list[int],
    episode_count: int,
    max_steps: int,
    deadline: float,
) -> EpisodeResults:
    """Run one episode, step by step, in each of the first `episode_count` envs."""
    arrays, active = batch.arrays, np.arange(batch.size) < episode_count
    results = EpisodeResults.create(batch.size, batch.spaces)
    returns, lengths, completed, infos, info_sums = results
    batch.steps_before = 0
    batch.reset(seeds)
    reset_policy(None)
    for env_index in range(episode_count, batch.size):
        batch.deactivate(env_index)
    while active.any():
        arrays.action[0] = select_action(batch.observations[0])
        batch.step(0)
        if not np.isfinite(arrays.reward[0]).all() or batch.spaces.observations.category_ranges:
            batch.check(1)
        returns += arrays.reward[0] * active
        lengths += active
        if batch.spaces.info_keys:
            info_sums[active] += batch.spaces.get_info_values(arrays.info[0, active])
        episode_done = arrays.episode_done[0]
        if arrays.valid is not None and (crashed := active & ~arrays.valid[0]).any():
            returns[crashed], lengths[crashed], episode_done = 0, 0, episode_done & ~crashed
            info_sums[crashed] = 0
            reset_policy(crashed)
        for _, env_index, info_metrics in batch.episode_infos:
            if active[env_index]:
                infos[env_index] = info_metrics
        if (stopped := active & (episode_done | (lengths >= max_steps))).any():
            completed |= stopped & episode_done
            active &= ~stopped
            for env_index in np.flatnonzero(stopped).tolist():
                batch.deactivate(env_index)
        batch.start_next_rollout(1)
        if time.perf_counter() >= deadline:
            break
    return results


def evaluate_policy(
    batch: EnvBatch,
    policy: Policy,
    episodes: int,
    seed: int,
    max_steps: int,
    deterministic: bool = True,
    first_episode: int = 0,
    deadline: float = math.inf,
) -> Evaluation:
    """Evaluate `policy`, resetting its hidden state before and after. See `run_episodes`."""
    policy = policy.resize_sets(batch.spaces.observations.capacities)

    def select_action(observation: Any) -> Any:
        return policy.act_packed(observation, batch.size, deterministic)

    policy.reset(seed=seed)
    evaluation = run_episodes(
        batch,
        select_action,
        policy.reset,
        episodes,
        seed,
        max_steps,
        deterministic=deterministic,
        first_episode=first_episode,
        run_episode_batch=partial(batch.run_episodes, policy, deterministic),
        deadline=deadline,
    )
    policy.reset()
    return evaluation


def evaluate_random_policy(
    batch: EnvBatch,
    episodes: int,
    seed: int,
    max_steps: int,
    first_episode: int = 0,
    deadline: float = math.inf,
) -> Evaluation:
    """Evaluate a policy that samples uniformly from the legal actions. See `run_episodes`."""
    rng = np.random.default_rng([seed, first_episode] if first_episode else seed)

    def select_action(observation: Any) -> Any:
        return batch.spaces.actions.sample_uniform(rng, observation.mask, batch.size)

    return run_episodes(
        batch,
        select_action,
        lambda _: None,
        episodes,
        seed,
        max_steps,
        first_episode=first_episode,
        run_episode_batch=partial(batch.run_episodes, None, False),
        deadline=deadline,
    )
