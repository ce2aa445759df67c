import dataclasses

import gymnasium as gym
import jax
import numpy as np
import pytest
from helpers import get_env_properties, train

from steadyrl import SettingsError
from steadyrl.envs.jax.classic_control import ENV_CLASSES

# Sampling bounds per state variable, wide enough to reach every wall, velocity limit and goal.
STATE_BOUNDS = {
    "CartPole-v1": [2.6, 3, 0.25, 3],
    "Pendulum-v1": [10, 8],
    "MountainCar-v0": [1.25, 0.07],
    "MountainCarContinuous-v0": [1.25, 0.07],
    "Acrobot-v1": [np.pi, np.pi, 4 * np.pi, 9 * np.pi],
}


@pytest.mark.parametrize("name", ENV_CLASSES)
def test_transitions_match_gymnasium_from_equal_states(name):
    step, gym_env = jax.jit(get_env_properties(name).jax_env.step), gym.make(name).unwrapped
    rng, terminated_values = np.random.default_rng(0), set()
    gym_env.action_space.seed(0)
    for _ in range(1000):
        state = (rng.uniform(-1, 1, len(STATE_BOUNDS[name])) * STATE_BOUNDS[name]).astype(
            np.float32
        )
        gym_env.reset()
        gym_env.state, action = state.astype(np.float64), gym_env.action_space.sample()
        observation, reward, terminated, _, _ = gym_env.step(action)
        actual = step(jax.random.key(0), np.append(state, np.float32(0)), action)
        # At full speed, Acrobot's integrator magnifies float32 rounding.
        np.testing.assert_allclose(
            actual[1], observation, atol=2e-3 if name == "Acrobot-v1" else 1e-5
        )
        assert actual[2] == pytest.approx(reward, abs=1e-4)
        assert actual[3] == terminated
        terminated_values.add(terminated)
    assert terminated_values == ({False} if name == "Pendulum-v1" else {False, True})


@pytest.mark.parametrize("name", ENV_CLASSES)
def test_initial_states_and_time_limits_match_gymnasium(name):
    jax_env, gym_env = get_env_properties(name).jax_env, gym.make(name)
    states, actual = jax.vmap(jax_env.reset)(jax.random.split(jax.random.key(0), 2000))
    expected = np.array([gym_env.reset(seed=seed)[0] for seed in range(2000)])
    for quantile in (0, 0.5, 1):
        difference = np.quantile(actual, quantile, 0) - np.quantile(expected, quantile, 0)
        assert (np.abs(difference) <= 0.1 * np.ptp(expected, 0)).all()
    time_limit, action = gym_env.spec.max_episode_steps, gym_env.action_space.sample()
    truncated_flags = [
        jax_env.step(None, states[0].at[-1].set(t), action)[4]
        for t in (time_limit - 2, time_limit - 1)
    ]
    assert truncated_flags == [False, True]


def test_customized_task_has_no_jax_implementation(monkeypatch):
    assert get_env_properties("Pendulum-v1", {"g": 3.0}).jax_env is None
    assert get_env_properties(gym.make("CartPole-v1")).jax_env is None
    modified_spec = dataclasses.replace(gym.registry["CartPole-v1"], max_episode_steps=50)
    monkeypatch.setitem(gym.registry, "CartPole-v1", modified_spec)
    assert get_env_properties("CartPole-v1").jax_env is None
    with pytest.raises(SettingsError, match="no equivalent JAX implementation"):
        train("CartPole-v1", backend="compiled")
