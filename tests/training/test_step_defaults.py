"""Defaults that depend on `steps` are recomputed, and replay buffers keep their contents."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from fixture_envs import GrayscaleEnv
from helpers import ROOT, assert_same_weights, read_tensors, train_small

import steadyrl
from steadyrl.settings import TaskShape, merge_settings

CONTINUOUS_SHAPE = TaskShape(features=3, image_side=0, continuous_actions=1)
REPLAY_PREFIX = "learner/per_env/algorithm/"


def resolve_config(config=None, **settings):
    return merge_settings(config, **settings).resolve(CONTINUOUS_SHAPE)


@pytest.mark.parametrize("algo", ["a2c", "ppo", "dqn", "sac"])
@pytest.mark.parametrize(
    "settings", [{"steps": "1M"}, {"steps": "3M"}, {"steps": "9M", "stop_at": 1}]
)
def test_config_defaults_are_recomputed_for_new_steps(algo, settings, tmp_path):
    (path := tmp_path / "config.toml").write_text(resolve_config(algo=algo, steps=5000).as_toml())
    expected = resolve_config(algo=algo, **settings).algorithm.as_dict()
    assert resolve_config(path, **settings).algorithm.as_dict() == expected


def test_explicit_or_edited_value_is_not_recomputed(tmp_path):
    (path := tmp_path / "config.toml").write_text(
        resolve_config(steps=5000, warm_up=1250).as_toml()
    )
    path.write_text(path.read_text().replace("noise_rate = 10.0", "noise_rate = 3.0", 1))
    algorithm = resolve_config(path, steps="1M").algorithm
    assert (algorithm.warm_up, algorithm.noise_rate) == (1250, 3)


def test_dqn_buffer_does_not_exceed_steps():
    assert resolve_config(algo="dqn", steps=1600).algorithm.buffer == 1600


def test_extended_run_grows_its_replay_buffer_and_keeps_the_contents():
    run = train_small("Pendulum-v1", 320, algo="sac")
    before = read_tensors(run, "checkpoint.safetensors")[REPLAY_PREFIX + "reward"]
    assert steadyrl.resume(run, steps=1280, progress=False).config.algorithm.buffer == 1280
    after = read_tensors(run, "checkpoint.safetensors")[REPLAY_PREFIX + "reward"]
    assert after.shape == (4, 320) and (after < 0).all()
    np.testing.assert_array_equal(after[:, :80], before)


def test_extended_run_recomputes_every_schedule():
    run = steadyrl.resume(train_small("Pendulum-v1", 320), steps=20_000, max_seconds=0)
    assert (run.config.algorithm.warm_up, run.config.algorithm.noise_rate) == (5000, 5)


def test_format_2_run_grows_its_replay_buffer():
    run = steadyrl.Run(shutil.copytree(ROOT / "tests/fixtures/format-2/sac-default-buffer", "run"))
    text = (run.path / "config.toml").read_text()
    assert f"buffer = {run.steps}\n" in text
    steps = 3 * run.steps
    assert steadyrl.resume(run, steps=steps, progress=False).config.algorithm.buffer == steps


class NoiseWrapper(gym.ObservationWrapper):
    def observation(self, observation):
        return observation ^ self.np_random.integers(2, size=observation.shape, dtype=np.uint8)


def make_stacked_env(episode_length):
    env = gym.wrappers.TimeLimit(GrayscaleEnv(), episode_length)
    return gym.wrappers.FrameStackObservation(env, 4)


@pytest.mark.parametrize(
    "make_env", [lambda: NoiseWrapper(make_stacked_env(10)), lambda: make_stacked_env(2)]
)
def test_frame_buffer_matches_plain_buffer_for_noisy_frames_and_short_episodes(make_env):
    settings = {"algo": "dqn", "buffer": 480, "images": "plain", "learning_starts": 0}
    deduplicated, expected = (
        train_small(make_env, 960, frames=frames, **settings) for frames in (4, 0)
    )
    assert_same_weights(deduplicated, expected)
    assert steadyrl.resume(deduplicated, env=make_env, steps=992, progress=False).steps == 992
