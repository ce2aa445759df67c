"""Reported returns match the deployed policy's, for any wrapper chain."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from fixture_envs import ChannelFirstEnv, SignalEnv
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import get_env_properties, train_small

import steadyrl
from steadyrl import EnvError
from steadyrl.envs.manager import open_envs
from steadyrl.policy.encoding import as_image

WRAPPER_KWARGS = {
    "NormalizeObservation": {},
    "NormalizeReward": {},
    "ClipReward": {"max_reward": 0.5},
}


@pytest.mark.parametrize("name", WRAPPER_KWARGS)
@pytest.mark.parametrize("form", ["factory", "instance", "vector", "sub-env", "eval_env"])
def test_normalizing_wrapper_is_rejected_by_name(name, form):
    def make_env():
        return wrappers.TimeLimit(getattr(wrappers, name)(SignalEnv(), **WRAPPER_KWARGS[name]), 10)

    arguments = {
        "factory": {"env": make_env},
        "instance": {"env": make_env()},
        "vector": {
            "env": getattr(wrappers.vector, name)(
                SyncVectorEnv([SignalEnv] * 4), **WRAPPER_KWARGS[name]
            )
        },
        "sub-env": {"env": SyncVectorEnv([make_env] * 4)},
        "eval_env": {"env": SignalEnv, "eval_env": make_env},
    }
    with pytest.raises(EnvError, match=f"has the wrapper {name}"):
        train_small(**arguments[form])


def test_normalizing_wrapper_in_another_process_is_rejected():
    def make_env():
        return wrappers.NormalizeReward(SignalEnv())

    with pytest.raises(EnvError, match="NormalizeReward"):
        train_small(partial(AsyncVectorEnv, [make_env], context="spawn"))


def test_frozen_observation_statistics_are_accepted():
    env = wrappers.NormalizeObservation(SignalEnv())
    env.update_running_mean = False
    assert steadyrl.check(env, steps=50).ok


def test_stack_of_channel_first_frames_is_the_same_image_as_channel_last():
    fields = []
    for shape in ((3, 8, 8), (8, 8, 3)):
        env = wrappers.ReshapeObservation(ChannelFirstEnv(), shape)
        fields += get_env_properties(
            wrappers.FrameStackObservation(env, 2)
        ).spaces.observations.fields
    assert [field.image for field in fields] == [(8, 8, 6)] * 2
    frames = np.random.default_rng(0).random((5, 2, 3, 8, 8), np.float32)
    np.testing.assert_array_equal(
        as_image(fields[0], frames), as_image(fields[1], np.moveaxis(frames, 2, -1))
    )


@pytest.fixture
def ale_py():
    return pytest.importorskip("ale_py")


@pytest.mark.parametrize("wrapper", ["RecordEpisodeStatistics", "FlattenObservation"])
def test_wrapper_on_atari_keeps_life_loss_terminations(ale_py, wrapper):
    from steadyrl.training.jobs import create_env_factory

    with open_envs(create_env_factory("ALE/Breakout-v5", None, {"wrappers": wrapper})) as envs:
        batch = envs.open_train_batch(300, 1)
        batch.reset([0])
        batch.arrays.action[:] = 1  # always fire, which serves the ball
        for t in range(300):
            batch.step(t)
        rollout = batch.get_rollout()
    assert rollout.terminated[: np.flatnonzero(rollout.episode_done)[0] + 1].sum() == 5


def test_incompatible_gymnasium_wrapper_error_names_spaces(ale_py):
    with pytest.raises(EnvError, match=r"ClipAction cannot wrap .* Discrete\(6\)"):
        steadyrl.check("ALE/Pong-v5", wrappers="ClipAction")


def test_atari_vector_env_with_distorted_returns_is_rejected(ale_py):
    game = "ALE/SpaceInvaders-v5"
    for env, env_kwargs, message in (
        (gym.make_vec(game), None, "reward_clipping is on"),
        (ale_py.AtariVectorEnv("pong", 1), None, "reward_clipping"),
        (game, {"reward_clipping": True}, "reward_clipping is on"),
        (gym.make_vec(game, reward_clipping=False, episodic_life=True), None, "single lives"),
    ):
        with pytest.raises(EnvError, match=message):
            steadyrl.check(env, env_kwargs=env_kwargs)
    unclipped = wrappers.vector.RecordEpisodeStatistics(gym.make_vec(game, reward_clipping=False))
    assert steadyrl.check(unclipped, steps=1500).random_return > 30
