"""Custom vector envs, and steps that violate the API."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import (
    FAST_COMPILE_SETTINGS,
    TOY_ENVS_FILE,
    collect_rollout,
    run_cli,
    to_flags,
    train_small,
)
from toy_envs import CounterEnv, ToyEnv, WalkJaxEnv

from steadyrl import EnvError


class SameStepVectorEnv(VectorEnv):
    """Observes 0, 1 and 2, then resets within the third step, with no final observation."""

    num_envs = 4
    single_observation_space, single_action_space = ToyEnv.observation_space, ToyEnv.action_space

    def __init__(self, mode=None):
        if mode:
            self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        self.step_counts = np.zeros(4, np.float32)
        return self.step_counts[:, None], {}

    def step(self, actions):
        self.step_counts = (self.step_counts + 1) % 3
        truncated = self.step_counts == 0
        return (
            self.step_counts[:, None],
            np.ones(4),
            np.zeros(4, bool),
            truncated,
            {"cost": truncated},
        )


def test_same_step_env_without_final_observation_loses_no_step(capsys):
    env = SameStepVectorEnv(AutoresetMode.SAME_STEP)
    rollout = collect_rollout(env, 6, 4)
    assert rollout.observation.floats[:, 0, 0].tolist() == [0, 1, 2] * 2
    assert rollout.next_observation.floats[:, 0, 0].tolist() == [1, 2, 2] * 2
    assert capsys.readouterr().err.count("bootstraps from its own value") == 1
    run = train_small(env)
    assert set(run.episodes()["return"]) == {3} and run.summary["info"] == {"cost": 1}


def test_undeclared_autoreset_mode_is_rejected(monkeypatch):
    # ale-py leaves its own mode in the dict that every subclass inherits.
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    with pytest.raises(EnvError, match="does not declare its autoreset mode"):
        train_small(SameStepVectorEnv())


def test_wrongly_declared_next_step_mode_is_detected():
    with pytest.raises(EnvError, match=r"at step 4: the autoreset mode is NEXT_STEP"):
        train_small(SameStepVectorEnv(AutoresetMode.NEXT_STEP))


def test_reset_that_ignores_reset_mask_is_detected():
    class UnevenEnv(SameStepVectorEnv):
        def step(self, actions):
            *results, truncated, _ = super().step(actions)
            return *results, truncated | [True, False, False, False], {}

    with pytest.raises(EnvError, match=r"Env 1, .* outside that mask"):
        train_small(UnevenEnv(AutoresetMode.DISABLED))


def wrap_step(env, function):
    step = env.step
    env.step = lambda *arguments: function(*step(*arguments))
    return env


def make_vector_env():
    return SyncVectorEnv([CounterEnv] * 4)


def add_two_costs(observation, reward, *rest):
    return observation, reward, 0.0, 0.0, *rest


def add_objective(observation, reward, *rest):
    return observation, np.stack([reward, reward], -1), *rest


class TwoObjectiveJaxEnv(WalkJaxEnv):
    def step(self, key, state, action):
        state, observation, _, *done_flags = super().step(key, state, action)
        return state, observation, observation, *done_flags


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: wrap_step(CounterEnv(), add_two_costs), "more than five values"),
        (
            lambda: gym.wrappers.TimeLimit(wrap_step(CounterEnv(), add_two_costs), 5),
            "more than five",
        ),
        (lambda: wrap_step(make_vector_env(), add_two_costs), "more than five values"),
        (lambda: wrap_step(CounterEnv(), add_objective), "weighted sum"),
        (lambda: wrap_step(make_vector_env(), add_objective), r"reward has shape \(4, 2\)"),
        (TwoObjectiveJaxEnv, r"reward has shape \(2,\)"),
        (lambda: gym.wrappers.vector.DictInfoToList(make_vector_env()), "DictInfoToList"),
    ],
)
def test_step_api_violation_error_names_cause(env, message):
    with pytest.raises(EnvError, match=message):
        train_small(env)


ASYNC_SOURCE = """
import gymnasium as gym
from toy_envs import CounterEnv

class CustomEnv(CounterEnv):
    pass

def make_envs():
    return gym.vector.AsyncVectorEnv([CustomEnv] * 4, context="forkserver")
"""


def test_async_vector_env_from_a_file_trains_on_forkserver(tmp_path, monkeypatch):
    (tmp_path / "my.envs.py").write_text(ASYNC_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(TOY_ENVS_FILE.parent), prepend=":")
    result = run_cli(
        "train", "my.envs.py:make_envs", "--steps", 64, *to_flags(**FAST_COMPILE_SETTINGS)
    )
    assert result.returncode == 0, result.stderr
