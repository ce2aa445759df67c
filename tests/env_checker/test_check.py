import json
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from steadyrl import SettingsError
from steadyrl.cli import main
from steadyrl.env_checker import check, checker


class ValidEnv(gym.Env):
    """Passes every check, unless `overrides` replaces one of its functions."""

    def __init__(self, high=2000.0, **overrides):
        self.observation_space, self.action_space = Box(0, high, (2,)), Discrete(3)
        self.get_observation = lambda env: [env.time, env.np_random.random()]
        self.get_reward = lambda env, action: 1000.0 * action
        self.get_done_flags = lambda env: (False, env.time == 10)
        vars(self).update(overrides)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32(self.get_observation(self)), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32(self.get_observation(self)),
            self.get_reward(self, action),
            *self.get_done_flags(self),
            {},
        )


class MaskedEnv(ValidEnv):
    def action_masks(self):
        return np.arange(3) == self.time % 3

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError("illegal action")
        return super().step(action)


def get_messages(result, level):
    return [
        f"{message.topic}: {message.text}" for message in result.remarks if message.level == level
    ]


def test_valid_env_passes_and_reports_random_return():
    result = check(ValidEnv)
    assert {message.level for message in result.remarks} == {"ok"}
    # An episode has 10 rewards of 0, 1,000 or 2,000. The standard error of 1,000 episodes is 82.
    assert result.random_return == pytest.approx(10_000, abs=330)


UNSEEDED_RNG = np.random.default_rng()
# A fragment of the expected warning, and the keyword arguments of `ValidEnv` that cause it.
DEFECTS = {
    "observation[0] is 0 to 10, but its space declares 0 to 5": {"high": 5.0},
    "observation[1] stays so close to 1.7e+09": {
        "high": np.inf,
        "get_observation": lambda env: [env.time, 1.7e9 + env.time],
    },
    "observations: The observation is constant": {"get_observation": lambda env: [1, 2]},
    "rewards: Sparse: 0 of 1,008": {"get_reward": lambda env, action: 0.0},
    "a reward other than -1": {
        "get_reward": lambda env, action: (env.np_random.random() < 0.01) - 1.0
    },
    "will dominate the other rewards": {
        "get_reward": lambda env, action: 1e6 if env.time == 10 else 1.0 + action
    },
    "All returns were equal": {"get_reward": lambda env, action: -1.0},
    "episodes: None ended in 1,008 steps": {"get_done_flags": lambda env: (False, False)},
    "truncated=True instead of terminated=True": {
        "get_done_flags": lambda env: (env.time == 10, False)
    },
    "seeding: The same seed": {"get_reward": lambda env, action: UNSEEDED_RNG.random()},
    "gymnasium: Expects `terminated` signal to be a boolean": {
        "get_done_flags": lambda env: (0, env.time == 10)
    },
}


@pytest.mark.parametrize("expected", DEFECTS)
def test_env_defect_produces_warning(expected):
    result = check(lambda: ValidEnv(**DEFECTS[expected]), steps=1000)
    assert result.ok
    assert any(expected in text for text in get_messages(result, "warning")), result


def test_slow_env_produces_warning_and_stops_at_timeout(monkeypatch):
    monkeypatch.setattr(checker, "DEFAULT_TIMEOUT_SECONDS", 0.01)
    result = check(lambda: ValidEnv(get_reward=lambda env, action: time.sleep(0.011) or 1.0))
    assert result.step_seconds >= 0.011
    assert any(
        "100,000 steps take the env 0:" in text and "--algo dqn" in text
        for text in get_messages(result, "warning")
    )
    assert "the same 16 steps" in str(result)


def test_check_takes_only_legal_actions():
    result = check(MaskedEnv, steps=100)
    assert "gymnasium: check_env passed." in get_messages(result, "ok")


def test_next_step_autoreset_steps_are_excluded_from_episodes():
    result = check(gym.vector.SyncVectorEnv([ValidEnv, ValidEnv]), steps=200)
    assert "length always 10" in str(result)
    assert not get_messages(result, "warning")


def create_nan_env(nan_step):
    return ValidEnv(get_observation=lambda env: [0, np.nan if env.time == nan_step else 1])


def test_nan_observation_is_an_error_with_location_and_exit_code(capsys):
    assert (
        main(["check", f"{__file__}:create_nan_env", "--env-kwargs", "nan_step=7", "--json"]) == 1
    )
    result = json.loads(capsys.readouterr().out)
    (error,) = (message["text"] for message in result["remarks"] if message["level"] == "error")
    assert not result["ok"]
    assert "step 7: observation[1] is nan" in error
    assert main(["check", "Pendulum-v1", "--steps", "1k"]) == 0
    assert capsys.readouterr().out.endswith("Pendulum-v1 can be trained on.\n")


def test_check_propagates_env_exception_and_rejects_zero_steps():
    with pytest.raises(ZeroDivisionError):
        check(
            lambda: ValidEnv(
                get_reward=lambda env, action: 1 / (env.time - 50),
                get_done_flags=lambda env: (0, 0),
            )
        )
    with pytest.raises(SettingsError, match="steps must be at least 1"):
        check(ValidEnv, steps=0)


def test_fixed_length_failure_is_not_reported_as_time_limit_or_sparse_reward():
    class ObstacleEnv(ValidEnv):
        """Terminates at step 31 if every action is 0, and otherwise at step 50."""

        def step(self, action):
            self.action_sum = (self.action_sum if self.time else 0) + action
            observation, _, _, _, info = super().step(action)
            return observation, 0.1, self.time == (50 if self.action_sum else 31), False, info

    warnings = get_messages(check(ObstacleEnv), "warning")
    assert not any("truncated=True instead" in text or "Sparse" in text for text in warnings)
