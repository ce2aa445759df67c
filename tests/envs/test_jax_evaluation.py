import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import train_small
from toy_envs import WalkJaxEnv

import steadyrl
from steadyrl.envs.jax import evaluation as jax_evaluation
from steadyrl.envs.manager import open_envs
from steadyrl.evaluation import evaluate_policy, evaluate_random_policy


class RandomTerminationJaxEnv:
    """Terminates at random. The reward is the continuous action, and category 1 is masked."""

    observation_space = Dict(noise=Box(0, 1, ()), action_mask=Box(0, 1, (3,), np.bool_))
    action_space = Tuple([Discrete(3), Box(0, 4, ())])

    def get_observation(self, key):
        return {"noise": jax.random.uniform(key), "action_mask": jnp.array([True, False, True])}

    def reset(self, key):
        return 0.0, self.get_observation(key)

    def step(self, key, state, action):
        observation, state = self.get_observation(key), state + action[0]
        reward = action[1] - 1000 * (action[0] == 1)
        return (
            state,
            observation,
            reward,
            observation["noise"] < 0.1,
            False,
            {"category_sum": state},
        )


def test_compiled_episodes_match_stepped_episodes(monkeypatch):
    monkeypatch.setattr(jax_evaluation, "CHUNK_STEPS", 4)
    policy = train_small(RandomTerminationJaxEnv, 64, memory="gru").policy
    with open_envs(RandomTerminationJaxEnv) as envs:
        batch = envs.open_eval_batch(4)
        with monkeypatch.context() as patch:
            patch.setattr(batch, "step", pytest.fail)
            compiled = evaluate_policy(batch, policy, 10, 0, 10)
            sampled = evaluate_policy(batch, policy, 10, 0, 10, deterministic=False)
        monkeypatch.setattr(batch, "run_episodes", lambda *_: None)
        stepped = evaluate_policy(batch, policy, 10, 0, 10)
    assert 0 < compiled.capped < 10 and compiled.returns == pytest.approx(stepped.returns)
    assert dataclasses.replace(compiled, returns=stepped.returns) == stepped
    assert sampled.lengths == compiled.lengths and sampled.returns != compiled.returns


def test_random_policy_is_uniform_over_bounds_and_legal_actions():
    with open_envs(RandomTerminationJaxEnv) as envs:
        result = evaluate_random_policy(envs.open_eval_batch(10), 300, 0, 1000)
    step_count = sum(result.lengths)
    assert sum(result.returns) / step_count == pytest.approx(2, abs=0.1)
    assert 300 * result.info["category_sum"] / step_count == pytest.approx(1, abs=0.1)


def test_invalid_value_in_compiled_episodes_is_reported():
    with (
        open_envs(WalkJaxEnv(nan_at=1)) as envs,
        pytest.raises(steadyrl.EnvError, match=r"at step 1: observation\[1\] is nan"),
    ):
        evaluate_random_policy(envs.open_eval_batch(2), 2, 0, 10)
