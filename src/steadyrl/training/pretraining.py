"""Replaces a new run's initial state by one that starts from its demonstrations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steadyrl.demonstrations.cloning import Cloner
from steadyrl.demonstrations.dagger import run_dagger
from steadyrl.demonstrations.dataset import Demonstrations
from steadyrl.engine.learner import Learner
from steadyrl.engine.state import LearnerState
from steadyrl.evaluation.controller import ControlledBatch
from steadyrl.policy.policy import Policy
from steadyrl.policy.serialization import Parameters
from steadyrl.runtime.compiler import jit
from steadyrl.training.plan import Job

EPOCHS = 30
ROUND_EPOCHS = 10  # between the rounds of DAgger, where the clone only chooses the next states


def pretrain(
    job: Job,
    learner: Learner,
    state: LearnerState,
    open_demonstrator: Callable[[], ControlledBatch],
    deadline: float,
) -> tuple[LearnerState, dict[str, Any]]:
    """Clone the demonstrations, and put some in the replay buffer, if there is one.

    Returns:
        The new state, and the keys of the summary that describe the clone.
    """
    run, settings = job.config.run, job.config.algorithm
    cloner, replicated = Cloner(learner.network, settings, run.seed), state.replicated
    is_fine_tuning = bool(job.initial_parameters or run.start_from)

    def clone(data: Demonstrations, epochs: int) -> Any:
        nonlocal replicated
        # A pretrained critic depends on its statistics.
        moments = replicated.observation_moments if is_fine_tuning else cloner.compute_moments(data)
        actor, fit = cloner.fit(replicated.params["actor"], moments, data, epochs)
        params = replicated.params | {"actor": actor}
        replicated = replicated._replace(params=params, observation_moments=moments)
        return fit

    def fit_policy(data: Demonstrations) -> Policy:
        clone(data, ROUND_EPOCHS)
        parameters = Parameters(replicated.params, replicated.observation_moments, None, 1.0)
        return Policy(learner.network, parameters)

    data = job.sources.log or run_dagger(
        open_demonstrator(), fit_policy, run.demonstration_steps, run.seed, deadline
    )
    fit = clone(data, EPOCHS)
    # The algorithm's initial state may hold copies of the parameters, such as a target network.
    keys, has_invalid_steps = state.per_env.key, False
    initial = learner.init(replicated.params, keys, replicated.hyperparams, has_invalid_steps)
    replicated, per_env = replicated._replace(algorithm=initial.replicated.algorithm), state.per_env
    if count := settings.prefilled_update_count:
        rollouts = data.to_rollouts(count, settings.rollout, settings.num_envs)
        if settings.clip_rewards:
            rollouts = rollouts._replace(reward=rollouts.reward.clip(-1, 1))
        buffer = jit(learner.untraced.prefill)(per_env.algorithm, rollouts)
        per_env = per_env._replace(algorithm=buffer)
        # The scale of rewards must bound the demonstrated ones, which training may not yet reach.
        if statistics := replicated.reward_statistics:
            max_abs = np.maximum(statistics.max_abs, abs(rollouts.reward).max())
            replicated = replicated.replace_reward_statistics(statistics._replace(max_abs=max_abs))
    summary = {"steps": len(data.labels), **fit._asdict()}
    return LearnerState(replicated, per_env), summary
