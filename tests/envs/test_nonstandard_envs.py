"""Envs that deviate from the API. Each either trains, or raises an error that names the cause."""

import os
import subprocess
import sys
from datetime import datetime
from functools import partial

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import (
    SMALL_SETTINGS,
    TOY_ENVS_FILE,
    assert_same_weights,
    count_life_losses,
    read_tensors,
    train_small,
)
from simulators import CueEnv
from toy_envs import CounterEnv, MaskedEnv, ToyEnv, WalkJaxEnv

import steadyrl
from steadyrl import EnvError


class OldApiFinalStepEnv(CueEnv):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return (
            (observation, reward, True, info)
            if truncated
            else (observation, reward, False, False, info)
        )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            partial(CueEnv, observation_space=Discrete(10), get_observation=lambda: 4.5),
            "observation is 4.5, outside Discrete",
        ),
        (
            partial(CueEnv, observation_space=Discrete(3), get_observation=lambda: 3),
            "observation is 3, outside Discrete",
        ),
        (
            partial(CueEnv, get_observation=lambda: np.array([datetime(2020, 1, 1), 1.0])),
            r"holds datetime.*not a number",
        ),
        (OldApiFinalStepEnv, "old Gym API.*including an episode's last"),
        (lambda: gym.wrappers.TimeLimit(OldApiFinalStepEnv(), 50), "old Gym API"),
    ],
)
def test_api_violation_error_names_cause(env, message):
    with pytest.raises(EnvError, match=message):
        train_small(env, 1000)


class InvalidFinalObservationEnv(ToyEnv):
    """The final observation is outside the observation space."""

    observation_space, length = Dict(t=Discrete(3), x=ToyEnv.observation_space), 3

    def get_observation(self):
        return {"t": self.t, "x": np.float32([np.nan if self.t == 3 else 0])}


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_observation_after_termination_is_ignored(mode, algo):
    env = (
        SyncVectorEnv([InvalidFinalObservationEnv] * 4, autoreset_mode=mode)
        if mode
        else InvalidFinalObservationEnv
    )
    assert train_small(env, 2000, algo=algo).eval_return == 3


def test_observation_after_truncation_is_validated():
    with pytest.raises(EnvError, match="is 3, outside"):
        train_small(partial(InvalidFinalObservationEnv, terminates=False, truncates=True))


def test_autoreset_steps_are_excluded_from_statistics():
    run = train_small(SyncVectorEnv([CounterEnv] * 4), 640)
    # The mean of 0, 1 and 2, without the final observation 3.
    assert read_tensors(run)["observation_moments/mean"] == pytest.approx(1)
    assert set(run.metrics()["rewarded"]) == {1}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("container_type", [list, tuple, dict])
def test_vector_env_mask_accepts_list_tuple_and_dict(container_type, mode):
    class ContainerMaskEnv(MaskedEnv):
        mask_source = "info"

        def get_info(self):
            flags = self.mask.tolist()
            return {
                "action_mask": {"a": flags} if container_type is dict else container_type(flags)
            }

        def get_reward(self, action):
            return super().get_reward(action["a"] if container_type is dict else action)

    space = Dict(a=Discrete(4)) if container_type is dict else Discrete(4)
    envs = SyncVectorEnv([partial(ContainerMaskEnv, action_space=space)] * 4, autoreset_mode=mode)
    assert train_small(envs).policy.network.spaces.masked


class KeyStateJaxEnv(WalkJaxEnv):
    """Keeps a PRNG key in its state, and has a `close`, as a host env does."""

    def reset(self, key):
        state, observation = super().reset(key)
        return (state, key), observation

    def step(self, key, state, action):
        next_key, noise_key = jax.random.split(state[1])
        next_state, observation, reward, *done_flags = super().step(key, state[0], action)
        return (
            (next_state, next_key),
            observation,
            reward + jax.random.normal(noise_key),
            *done_flags,
        )

    def close(self):
        pass


def test_jax_env_with_key_in_state_and_close_method_resumes():
    uninterrupted = train_small(KeyStateJaxEnv, 1280, callback=None)
    stopped = train_small(KeyStateJaxEnv, 1280, callback=lambda _: True)
    assert uninterrupted.summary["backend"] == "compiled"
    assert_same_weights(steadyrl.resume(stopped, env=KeyStateJaxEnv), uninterrupted)


@pytest.mark.slow
def test_train_resume_and_export_work_with_jax_x64():
    code = f"""
import steadyrl
for env, settings in [
    ("Pendulum-v1", {{"optimizer": "soap"}}),
    ("{TOY_ENVS_FILE}:MaskedEnv", {{"algo": "ppo", "memory": "gru"}}),
    ("{TOY_ENVS_FILE}:WalkJaxEnv", {{"algo": "dqn"}}),
]:
    settings = {SMALL_SETTINGS} | settings
    run = steadyrl.train(env, steps=64, eval_episodes=1, progress=False, **settings)
    steadyrl.export(steadyrl.resume(run, steps=128, progress=False), run.path / "a.onnx")
"""
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    result = subprocess.run(
        [sys.executable, "-Werror::FutureWarning", "-c", code], env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


def test_legacy_atari_id_resolves():
    code = (
        "from helpers import get_env_properties\n"
        "print(get_env_properties('Pong-v4').spaces.actions.space)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=TOY_ENVS_FILE.parent, capture_output=True
    )
    assert result.stdout == b"Discrete(6)\n", result.stderr


def test_atari_returns_cover_full_games_with_episodic_life():
    assert count_life_losses("ALE/Breakout-v5") == 5
    env_kwargs = {"img_height": 16, "img_width": 16}
    episodic_life_run, full_game_run = (
        train_small(
            "ALE/Breakout-v5",
            1600,
            env_kwargs=env_kwargs | {"episodic_life": episodic_life},
            eval_max_steps=400,
        )
        for episodic_life in (True, False)
    )
    assert min(episodic_life_run.episodes()["length"]) > 0.7 * min(
        full_game_run.episodes()["length"]
    )
    assert episodic_life_run.summary["eval_length"] > 100
