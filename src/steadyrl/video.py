"""Records a policy's episodes as a GIF or an MP4, without a display."""

import contextlib
import inspect
import io
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.host.sync_batch import SyncEnvBatch
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.envs.registry import get_signature
from steadyrl.errors import (
    EnvError,
    SettingsError,
    StorageError,
    format_install_hint,
    import_optional,
)
from steadyrl.evaluation import Evaluation, run_episodes
from steadyrl.policy.policy import Policy
from steadyrl.rollout import PackedObservation
from steadyrl.runs.policy_source import PolicySource
from steadyrl.runtime.signals import handle_signals
from steadyrl.settings import RunSettings
from steadyrl.settings.run import parse_episode_count
from steadyrl.storage import handle_write_errors, write_atomically

type FrameEncoder = Callable[[Image.Image], object]

DEFAULT_MAX_STEPS = 1000
DEFAULT_FPS = 30
OBSERVATION_FPS = 15  # Atari's 60 frames per second, with a frame skip of 4
GIF_FPS = 25  # browsers slow down GIFs with a much higher frame rate
MIN_SIDE = 240  # pixels on the longer side; smaller frames are upscaled
HEADLESS_VARIABLES = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MUJOCO_GL": "egl"}


@dataclass(frozen=True)
class Recording:
    """The result of `record`.

    Attributes:
        path: The video file.
        frames: The number of frames captured. A GIF may keep fewer.
        evaluation: The statistics of the recorded episodes.
    """

    path: Path
    frames: int
    evaluation: Evaluation


def record(
    run: str | os.PathLike[str] | Policy,
    out: str | os.PathLike[str],
    *,
    env: Any = None,
    episodes: int = 1,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
    best: bool = False,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Any = None,
) -> Recording:
    """Record a video of a policy, on the same episodes that `evaluate` runs with this `seed`.

    Frames come from the env's `render()`. If the env cannot render but has an image observation,
    the observations are recorded instead. No display is needed.

    Args:
        run: A `Run`, a run directory, a policy file or a `Policy`.
        out: The output file. Its suffix, .gif or .mp4, selects the format.
        env: The env to record in. By default, the run's evaluation env.
        episodes: The number of episodes.
        seed: The seed of the episodes and of sampled actions.
        deterministic: Take greedy actions if true, and sample actions otherwise.
        max_steps: The step count at which an episode is truncated.
        best: Record the run's best policy instead of its final one.
        env_kwargs: Keyword arguments for the env's constructor, merged with the run's.
        wrappers: Gymnasium wrappers to apply to the env. By default, the run's.

    Returns:
        The output `path`, the number of `frames`, and the `evaluation` of the recorded episodes.

    Raises:
        SettingsError: If an argument is invalid.
        EnvError: If the env provides no frames, or does not match the policy's spaces.
        StorageError: If the video cannot be written.
    """
    out = Path(out)
    # Constructing the settings validates the arguments.
    RunSettings(eval_episodes=parse_episode_count(episodes), seed=seed, eval_max_steps=max_steps)
    if out.suffix.lower() not in _ENCODERS:
        raise SettingsError(
            f"The output file {out} must end in .gif or .mp4, which selects the format."
        )
    policy_source = PolicySource.from_argument(run, best=best)
    policy = policy_source.policy
    factory = policy_source.create_env_factory(env, env_kwargs, wrappers)
    with handle_signals(), _use_headless_rendering(), open_envs(_set_render_mode(factory)) as envs:
        envs.bind_spaces(policy.network.spaces)
        policy = policy.resize_sets(envs.properties.spaces.observations.capacities)
        batch, fps = envs.open_eval_batch(1), _get_render_fps(envs)
        read_frame = None if fps else _create_frame_reader(envs)
        with _ENCODERS[out.suffix.lower()](out, fps or OBSERVATION_FPS) as encode_frame:
            writer = _FrameWriter(encode_frame)
            if fps and isinstance(batch, SyncEnvBatch):
                batch.envs = [_RecordingWrapper(instance, writer) for instance in batch.envs]

            def select_actions(observation: PackedObservation) -> NDArray[np.float32]:
                if read_frame:
                    writer.write_frame(read_frame(observation))
                return policy.act_packed(observation, batch.size, deterministic)

            policy.reset(seed=seed)
            evaluation = run_episodes(
                batch, select_actions, policy.reset, episodes, seed, max_steps, deterministic
            )
    return Recording(out, writer.frame_count, evaluation)


@contextlib.contextmanager
def _use_headless_rendering() -> Iterator[None]:
    """Select offscreen backends for pygame and MuJoCo if there is no display."""
    has_display = sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))
    added_variables = {
        name: value
        for name, value in HEADLESS_VARIABLES.items()
        if not has_display and name not in os.environ
    }
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            os.environ.pop(name, None)


def _set_render_mode(factory: EnvFactory) -> EnvFactory:
    """Return a factory that passes `render_mode="rgb_array"`, if the constructor supports it.

    Only the constructor is inspected, so that no extra env instance is created. For an instance,
    or a constructor without that parameter, `_RecordingWrapper` sets the mode instead.
    """
    constructor = factory.get_constructor()
    metadata = getattr(constructor, "metadata", None) or {"render_modes": ["rgb_array"]}
    if constructor and "rgb_array" in metadata.get("render_modes", ()):
        accepts_render_mode = any(
            parameter.name == "render_mode"
            or (parameter.kind == parameter.VAR_KEYWORD and inspect.isclass(constructor))
            for parameter in get_signature(constructor).parameters.values()
        )
        if accepts_render_mode:
            return replace(factory, make=partial(factory.make, render_mode="rgb_array"))
    return factory


def _get_render_fps(envs: EnvManager) -> float | None:
    """Return the env's frame rate, or None if it cannot render a single env as `rgb_array`."""
    env = envs.first_env
    metadata = env.metadata if isinstance(env, gym.Env) and not envs.properties.is_vector else {}
    if "rgb_array" not in metadata.get("render_modes", ()):
        return None
    return metadata.get("render_fps") or DEFAULT_FPS


def _create_frame_reader(envs: EnvManager) -> Callable[[PackedObservation], NDArray[np.uint8]]:
    """Return a function that extracts env 0's image, or the newest frame of a frame stack."""
    fields = envs.properties.spaces.observations.fields
    field = next((field for field in fields if field.image), None)
    if field is None:
        raise EnvError(
            f"{envs.factory.label} has no frames to record: it cannot render a single env, and "
            'its observation is not an image. Set metadata = {"render_modes": ["rgb_array"]} and '
            "implement a render() that returns a uint8 array of shape [height, width, 3]."
        )

    def read_frame(observation: PackedObservation) -> NDArray[np.uint8]:
        pixels = np.asarray(field.read(observation)[0], np.float32).reshape(field.shape)
        if pixels.ndim == 4:
            pixels = pixels[-1]
        if field.is_channel_first:
            pixels = np.moveaxis(pixels, 0, -1)
        if pixels.ndim == 3 and pixels.shape[2] != 3:
            pixels = pixels[..., -1]
        if not (field.in_bytes and np.max(getattr(field.space, "high", 1)) == 255):
            pixels = 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        return pixels.astype(np.uint8)

    return read_frame


class _FrameWriter:
    """Validates frames, resizes them to the upscaled size of the first one, and encodes them."""

    def __init__(self, encode_frame: FrameEncoder) -> None:
        self.encode_frame = encode_frame
        self.frame_count = 0
        self.frame_size = (0, 0)

    def write_frame(self, frame: Any) -> None:
        pixels = np.asarray(frame)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise EnvError(
                f"render() returned dtype {pixels.dtype} and shape {pixels.shape}. In rgb_array "
                "mode, it must return a uint8 array of shape [height, width, 3]."
            )
        image = Image.fromarray(pixels).convert("RGB")
        if not self.frame_count:
            scale = math.ceil(MIN_SIDE / max(image.size))
            # H.264 requires even dimensions.
            width, height = (scale * side + scale * side % 2 for side in image.size)
            self.frame_size = (width, height)
        self.encode_frame(image.resize(self.frame_size, Image.Resampling.NEAREST))
        self.frame_count += 1


class _RecordingWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Captures a frame of every state.

    The initial state is captured on the first `step`, because the last `reset` starts an episode
    that is never run.
    """

    def __init__(self, env: gym.Env[Any, Any], writer: _FrameWriter) -> None:
        super().__init__(env)
        env.unwrapped.render_mode = "rgb_array"
        self.writer, self.is_episode_start = writer, True

    def reset(self, **options: Any) -> Any:
        self.is_episode_start = True
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        if self.is_episode_start:
            self._record_frame()
        result = self.env.step(action)
        self._record_frame()
        return result

    def _record_frame(self) -> None:
        self.is_episode_start = False
        try:
            frame = self.env.render()
        except gym.error.DependencyNotInstalled:
            raise EnvError(
                f"Rendering this env requires pygame. {format_install_hint('video')}"
            ) from None
        except Exception as error:  # OpenGL loaders raise many exception types
            if not hasattr(self.unwrapped, "mujoco_renderer"):
                raise
            raise EnvError(
                f"MuJoCo failed to render ({type(error).__name__}). Install EGL (on Debian: "
                "apt install libegl1 libgl1-mesa-dri), or set MUJOCO_GL to an installed backend."
            ) from None
        self.writer.write_frame(frame)


@contextlib.contextmanager
def _open_gif_encoder(path: Path, fps: float) -> Iterator[FrameEncoder]:
    """Buffer about `GIF_FPS` frames per second, plus the last frame, and write them on exit."""
    frame_skip, frame_count = max(round(fps / GIF_FPS), 1), 0
    frames: list[Image.Image] = []

    def encode_frame(image: Image.Image) -> None:
        nonlocal frame_count
        if frame_count and (frame_count - 1) % frame_skip:
            frames.pop()  # the previous frame was kept only in case it was the last
        frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))
        frame_count += 1

    yield encode_frame
    buffer, duration_ms = io.BytesIO(), 1000 * frame_skip / fps
    frames[0].save(
        buffer, "GIF", save_all=True, append_images=frames[1:], duration=duration_ms, loop=0
    )
    _write_video(path, buffer.getvalue())


@contextlib.contextmanager
def _open_mp4_encoder(path: Path, fps: float) -> Iterator[FrameEncoder]:
    """Pipe frames to ffmpeg. imageio's writer would fork, which makes JAX warn of a deadlock."""
    ffmpeg = import_optional("imageio_ffmpeg", "video").get_ffmpeg_exe()
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory) / "video.mp4"
        input_options = ["-f", "image2pipe", "-codec", "ppm", "-framerate", str(fps), "-i", "-"]
        command = [ffmpeg, "-v", "fatal", *input_options, "-pix_fmt", "yuv420p", temporary_path]
        with (
            contextlib.suppress(BrokenPipeError),  # the exit code reports the failure
            subprocess.Popen(command, stdin=subprocess.PIPE) as process,
        ):
            pipe = process.stdin
            assert pipe
            yield lambda image: pipe.write(b"P6 %d %d 255\n" % image.size + image.tobytes())
        if process.wait():
            raise StorageError(
                f"ffmpeg failed to encode {path}. Free disk space, or record a .gif."
            )
        _write_video(path, temporary_path.read_bytes())


def _write_video(path: Path, content: bytes) -> None:
    with handle_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


_ENCODERS = {".gif": _open_gif_encoder, ".mp4": _open_mp4_encoder}
