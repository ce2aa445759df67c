"""Settings that are independent of the algorithm: env, duration, hardware and logging."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from steadyrl.errors import SettingsError
from steadyrl.settings.algorithms import ALGORITHMS
from steadyrl.settings.presets import PRESETS
from steadyrl.settings.schema import SettingGroup, Settings, convert, setting

EVAL_EPISODES = 10
# The settings that may change when a run is resumed.
RESUMABLE = (
    "steps",
    "stop_at",
    "max_seconds",
    "workers",
    "env_restarts",
    "device",
    "devices",
    "checkpoint_seconds",
    "save_every",
    "tensorboard",
    "baseline",
)


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    env: str = setting(
        "",
        "env to train on: a Gymnasium id, module:Id, or file.py:ClassOrFactory",
        group=SettingGroup.COMMON,
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "keyword arguments of the env constructor, as name=value,...", group=SettingGroup.COMMON
    )
    wrappers: list[str] = setting(
        [],
        "Gymnasium wrappers, innermost first, one per flag: Name, Name(key=value), module:Name "
        "or file.py:Name",
        group=SettingGroup.COMMON,
        is_list=True,
        accepts_objects=True,
    )
    ignore: list[str] = setting(
        [], "observation keys to drop, one per flag", group=SettingGroup.ENV, is_list=True
    )
    entities: list[str] = setting(
        [],
        "observation keys whose first axis lists interchangeable entities, one per flag",
        group=SettingGroup.ENV,
        is_list=True,
    )
    max_entities: int = setting(
        0,
        "maximum length of a Sequence observation",
        group=SettingGroup.ENV,
        low=1,
        high=4096,
        auto=True,
    )
    eval_env: str = setting(
        "",
        "evaluation (validation) env, if it differs from the training env",
        group=SettingGroup.EVALUATION,
        accepts_objects=True,
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {},
        "keyword arguments of the evaluation env; without eval_env, overrides of env_kwargs",
        group=SettingGroup.EVALUATION,
    )
    score_by: str = setting(
        "return",
        "metric for stop_at, the best policy, compare and tune: return, success_rate, "
        "info.NAME, or -info.NAME to minimize it",
        group=SettingGroup.EVALUATION,
    )
    baseline: str = setting(
        "",
        "controller (file.py:name), run or policy file to compare with, on the same episode seeds",
        group=SettingGroup.CONTROLLER,
        accepts_objects=True,
    )
    demonstrations: str = setting(
        "",
        "controller (file.py:name), log (.csv, .npz, .parquet) or Minari dataset to clone before "
        "training",
        group=SettingGroup.CONTROLLER,
        accepts_objects=True,
    )
    demonstration_steps: int = setting(
        20_000,
        "env steps in which a controller is queried for cloning; they do not count toward steps",
        group=SettingGroup.IMITATION,
        low=100,
        high=10**7,
    )
    algo: str = setting("a2c", "RL algorithm", group=SettingGroup.COMMON, choices=ALGORITHMS)
    preset: str = setting(
        "default",
        "named set of hyperparameters, which explicit settings override",
        group=SettingGroup.COMMON,
        choices=tuple(PRESETS),
    )
    steps: int = setting(
        100_000,
        "total timesteps per seed, summed over all envs and rounded up to whole rollouts; auto "
        "trains until the return stops improving, and 0 only clones the demonstrations",
        group=SettingGroup.COMMON,
    )
    seed: int = setting(
        0, "random seed of the first run", group=SettingGroup.COMMON, high=2**31 - 1
    )
    seeds: int = setting(
        1,
        "number of runs to train, with consecutive seeds",
        group=SettingGroup.COMMON,
        low=1,
        high=10_000,
    )
    start_from: str = setting(
        "", "run directory or policy file to fine-tune (warm start)", group=SettingGroup.RUN_CONTROL
    )
    stop_at: float = setting(
        math.inf,
        "early stopping threshold for the mean score of the last 20 training episodes",
        group=SettingGroup.RUN_CONTROL,
        low=-math.inf,
        high=math.inf,
    )
    max_seconds: float = setting(
        math.inf, "wall-clock time limit, in seconds", group=SettingGroup.RUN_CONTROL, high=math.inf
    )
    backend: str = setting(
        "auto",
        "env backend: compiled steps a JAX env, and gymnasium a Python env",
        group=SettingGroup.HARDWARE,
        choices=("auto", "compiled", "gymnasium"),
    )
    workers: int = setting(
        0,
        "number of processes that step Gymnasium envs, including the main process",
        group=SettingGroup.HARDWARE,
        low=1,
        high=1024,
        auto=True,
    )
    env_restarts: int = setting(
        0,
        "maximum number of restarts of crashed env instances before the run fails",
        group=SettingGroup.ENV,
    )
    device: str = setting(
        "auto",
        "type of device that runs the networks",
        group=SettingGroup.COMMON,
        choices=("auto", "cpu", "gpu", "tpu"),
    )
    devices: int = setting(
        0,
        "number of devices over which one run shards its envs (data parallelism)",
        group=SettingGroup.HARDWARE,
        low=1,
        high=65536,
        auto=True,
    )
    log_every: int = setting(
        0,
        "logging interval: env steps per row of metrics.csv",
        group=SettingGroup.LOGGING,
        low=1,
        auto=True,
    )
    eval_every: int = setting(
        0, "evaluation interval, in env steps", group=SettingGroup.EVALUATION, low=1, auto=True
    )
    eval_episodes: int = setting(
        0,
        "number of episodes per evaluation",
        group=SettingGroup.EVALUATION,
        low=1,
        high=10**6,
        auto=True,
    )
    eval_max_steps: int = setting(
        0,
        "step limit at which an evaluation episode is truncated",
        group=SettingGroup.EVALUATION,
        low=1,
        auto=True,
    )
    checkpoint_seconds: float = setting(
        30.0,
        "checkpoint interval in seconds, which bounds the work lost in a crash",
        group=SettingGroup.LOGGING,
        high=math.inf,
    )
    save_every: int = setting(
        0,
        "interval between policy snapshots in policies/, in env steps; 0 disables them",
        group=SettingGroup.LOGGING,
    )
    tensorboard: bool = setting(
        False, "also write TensorBoard event files", group=SettingGroup.LOGGING
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.steps or self.demonstrations):
            raise SettingsError(
                "steps must be at least 1 without demonstrations, not 0. The nearest valid value "
                "is 1."
            )
        if not re.fullmatch(r"return|success_rate|-?info\..+", self.score_by):
            raise SettingsError(
                "score_by must be return, success_rate, info.NAME, or -info.NAME where lower is "
                f"better, not {self.score_by!r}."
            )

    @property
    def has_eval_env(self) -> bool:
        return bool(self.eval_env or self.eval_env_kwargs)

    def to_eval_settings(self) -> Self:
        """Return a copy in which `env` and `env_kwargs` describe the evaluation env."""
        kwargs = ({} if self.eval_env else self.env_kwargs) | self.eval_env_kwargs
        return replace(self, env=self.eval_env or self.env, env_kwargs=kwargs)


def parse_episode_count(episodes: Any) -> int:
    """Parse the episode count of an explicit evaluation, for which "auto" is not valid."""
    spec = replace(RunSettings.get_specs()["eval_episodes"], auto=False)
    return int(convert("eval_episodes", episodes, int, spec))
