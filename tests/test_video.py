"""Tests of `record`. The policies are untrained, because recording does not depend on training."""

import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import get_env_properties
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image, ImageSequence

import steadyrl
from steadyrl.cli import main
from steadyrl.errors import EnvError
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.serialization import Parameters, write_policy
from steadyrl.settings import merge_settings
from steadyrl.video import record


class RenderedEnv(gym.Env):
    """Has 4-step episodes with one legal action per step. A frame's brightness is 50 * time."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = Box(0, 9, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.array([self.time], np.float32)

    def action_masks(self):
        return np.arange(3) == self.time % 3

    def step(self, action):
        assert self.action_masks()[action]
        self.time += 1
        return self.get_observation(), 1.0, self.time == 4, False, {}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((9, 15, 3), 50 * self.time, np.uint8)


class NonRenderingEnv(RenderedEnv):
    metadata = {}  # noqa: RUF012


class FrameStackEnv(NonRenderingEnv):
    observation_space = Box(0, 255, (2, 8, 8), np.uint8)

    def get_observation(self):
        return np.stack([np.full((8, 8), value, np.uint8) for value in (7, 50 * self.time)])


def write_untrained_run(env, **settings):
    properties = get_env_properties(env)
    base_settings = {
        "hidden": (8,),
        "normalize_observations": False,
        "env": env if isinstance(env, str) else "",
    }
    config = merge_settings(**base_settings | settings).resolve(properties.spaces.shape)
    network = Network(properties.spaces, Architecture.from_settings(config.algorithm))
    Path("run").mkdir()
    Path("run/config.toml").write_text(config.as_toml())
    params = network.init(0, config.algorithm)
    write_policy(
        Path("run/policy.safetensors"), network, Parameters(params, None, None, np.float32(1)), ""
    )
    return steadyrl.Run("run")


def read_frame_brightness(path):
    with Image.open(path) as gif:
        return [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(gif)]


def test_record_captures_every_state_once_with_masks_and_recurrent_policy():
    recording = record(
        write_untrained_run(RenderedEnv, memory="gru"), "new/a.gif", env=RenderedEnv, episodes=2
    )
    assert read_frame_brightness("new/a.gif") == [0, 50, 100, 150, 200] * 2
    assert recording.evaluation.returns == (4, 4) and recording.frames == 10


def test_gif_skips_frames_at_high_fps_but_keeps_duration_and_last_frame(monkeypatch):
    monkeypatch.setitem(RenderedEnv.metadata, "render_fps", 75)
    record(write_untrained_run(RenderedEnv), "a.gif", env=RenderedEnv)
    assert read_frame_brightness("a.gif") == [0, 150, 200]
    with Image.open("a.gif") as gif:
        assert gif.info["duration"] == 40


def test_mp4_contains_every_frame():
    record(write_untrained_run(RenderedEnv), "a.mp4", env=RenderedEnv(), max_steps=3)
    decode_command = [get_ffmpeg_exe(), "-i", "a.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    pixels = np.frombuffer(subprocess.run(decode_command, capture_output=True).stdout, np.uint8)
    assert pixels.reshape(-1, 144, 240).mean((1, 2)) == pytest.approx([0, 50, 100, 150], abs=3)


def test_vector_env_is_recorded_from_newest_observation_frame():
    def create_vector_env():
        return gym.vector.SyncVectorEnv([FrameStackEnv, FrameStackEnv])

    record(write_untrained_run(create_vector_env), "a.gif", env=create_vector_env)
    assert read_frame_brightness("a.gif") == [0, 50, 100, 150]


def test_cartpole_records_evaluation_episode_without_display(monkeypatch, capsys):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = write_untrained_run("CartPole-v1")
    assert main(["record", "run", "--out", "a.gif", "--seed", "3"]) == 0
    assert str(steadyrl.evaluate(run, episodes=1, seed=3)) in capsys.readouterr().out
    with Image.open("a.gif") as gif:
        assert gif.size == (600, 400) and gif.n_frames > 3


@pytest.mark.parametrize("out", ["a.gif", "a.mp4"])
def test_record_rejects_env_without_valid_frames(monkeypatch, out):
    run = write_untrained_run(RenderedEnv)
    with pytest.raises(EnvError, match=r"no frames to record.*render_modes"):
        record(run, out, env=NonRenderingEnv)
    monkeypatch.setattr(RenderedEnv, "render", lambda self: None)
    with pytest.raises(EnvError, match=r"render\(\) returned"):
        record(run, out, env=RenderedEnv)
    assert not Path(out).exists()


def test_record_rejects_invalid_arguments_with_one_line_error(write_synthetic_seeds, capsys):
    write_untrained_run(RenderedEnv)
    write_synthetic_seeds("all", [{}])
    for arguments, message in [
        ("run --out a.avi", "must end in .gif or .mp4"),
        ("run --out a.gif", "Give the env again"),
        ("run --out a.gif --best", "best.safetensors"),
        ("run --out a.gif --env CartPole-v1", "Use an env with the policy's spaces"),
        ("all --out a.gif", "Choose one, such as all/seed-0"),
        ("missing --out a.gif", "not a run directory"),
    ]:
        assert main(["record", *arguments.split()]) != 0
        [line] = capsys.readouterr().err.splitlines()
        assert message in line


def test_record_accepts_policy_file():
    assert (
        record(write_untrained_run("CartPole-v1").path / "policy.safetensors", "a.gif").frames > 3
    )
