"""Merges settings. In increasing precedence: task defaults, preset, TOML file, flags."""

import math
import os
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from steadyrl.errors import SettingsError
from steadyrl.migrations import upgrade_config
from steadyrl.settings.algorithms import ALGORITHMS, AlgorithmSettings, DefaultsContext, TaskShape
from steadyrl.settings.algorithms.replay import ReplaySettings
from steadyrl.settings.env_kwargs import NONE_MARKER, replace_leaves
from steadyrl.settings.presets import PRESETS
from steadyrl.settings.run import EVAL_EPISODES, RunSettings
from steadyrl.settings.schema import suggest_setting

MIN_EVAL_MAX_STEPS = 10_000
MAX_EXPECTED_STEPS = 1_000_000  # of a run with `stop_at`, whose `steps` is only a cap
MAX_UPDATES = 2**31 - 1  # the update counter lives on the device, as an int32
# Run settings whose default, "auto", is resolved from the env, `steps` or the machine.
_DERIVED_SETTINGS = {
    "backend",
    "device",
    "devices",
    "log_every",
    "eval_every",
    "eval_episodes",
    "eval_max_steps",
}
AUTOMATIC_TABLE = "automatic"  # the config.toml table that lists derived settings
AUTO = "auto"
CONFIG_FORMAT = 4  # stored in AUTOMATIC_TABLE
_BATCH_SHAPE_SETTINGS = {"num_envs", "rollout"}  # fixed by a checkpoint's array shapes
# Their defaults depend on demonstrations, cost limits or entities. A new run from a saved config
# derives them again, since it may add or remove one of those. A resumed run never does.
_INITIAL_SETTINGS = {
    "imitation_coef",
    "prefill",
    "frames",
    "horizon_warm_up",
    "quiet_error",
    "curiosity",
}


@dataclass(frozen=True)
class Config:
    """The resolved settings of a run."""

    run: RunSettings
    algorithm: AlgorithmSettings
    # Settings that were derived from the env, `steps` or the machine, and may be derived again.
    automatic: frozenset[str] = frozenset()

    @property
    def total_updates(self) -> int:
        return math.ceil(self.run.steps / self.algorithm.batch_size)

    @property
    def has_auto_steps(self) -> bool:
        """Whether `run.steps` is only the current budget, which grows while the return improves."""
        return "steps" in self.automatic

    def extend_auto_steps(self, steps: int) -> Config:
        """Set the budget of `steps="auto"`."""
        extended = self.apply_resume_changes(steps=steps)
        return replace(extended, automatic=extended.automatic | {"steps"})

    def replace_run(self, **changes: Any) -> Config:
        return replace(self, run=replace(self.run, **changes))

    def apply_resume_changes(self, **changes: Any) -> Config:
        """Apply `changes`. If they include `steps`, derive the automatic intervals again."""
        changed = replace(self.replace_run(**changes), automatic=self.automatic - changes.keys())
        intervals = _compute_intervals(changed.run, self.algorithm) if "steps" in changes else {}
        derived = {name: value for name, value in intervals.items() if name in self.automatic}
        return changed.replace_run(**derived)._validate_update_count()

    def refresh_task_defaults(self, shape: TaskShape) -> Config:
        """Recompute a resumed run's step-dependent defaults, and fill in missing settings."""
        stored = self.algorithm.get_explicit()
        derived = self.automatic - _BATCH_SHAPE_SETTINGS - _INITIAL_SETTINGS
        explicit = type(self.algorithm)(**{name: stored[name] for name in stored.keys() - derived})
        algorithm = (
            UnresolvedConfig(self.run, explicit, self.has_auto_steps).resolve(shape).algorithm
        )
        if "buffer" in derived:  # never shrink the buffer, which would drop transitions
            assert isinstance(algorithm, ReplaySettings)
            algorithm = replace(algorithm, buffer=max(algorithm.buffer, stored["buffer"]))
        return replace(self, algorithm=algorithm)

    def _validate_update_count(self) -> Config:
        if self.total_updates > MAX_UPDATES:
            raise SettingsError(
                f"steps={self.run.steps:,} needs more than the maximum of {MAX_UPDATES:,} updates. "
                "Increase num_envs or rollout, or decrease steps."
            )
        return self

    def as_dict(self) -> dict[str, Any]:
        return self.run.as_dict() | self.algorithm.as_dict()

    def as_toml(self) -> str:
        values = self.as_dict()
        automatic = {"format": CONFIG_FORMAT} | {
            name: values[name] for name in sorted(self.automatic)
        }
        return format_toml(values | {AUTOMATIC_TABLE: automatic})

    @classmethod
    def read(cls, path: Path) -> Config:
        explicit, automatic = read_config(path)
        stored = merge_settings(**explicit | automatic)
        return cls(stored.run, stored.algorithm, frozenset(automatic))


@dataclass(frozen=True)
class UnresolvedConfig:
    """Validated settings, whose task-dependent defaults are not yet filled in."""

    run: RunSettings
    algorithm: AlgorithmSettings
    has_auto_steps: bool = False  # if so, `run.steps` is the initial budget

    def merge(self, **settings: Any) -> UnresolvedConfig:
        explicit = self.run.get_explicit() | self.algorithm.get_explicit()
        auto_steps = {"steps": AUTO} if self.has_auto_steps else {}
        return merge_settings(**explicit | auto_steps | settings)

    def resolve(self, shape: TaskShape, time_limit: int | None = None, **fixed: Any) -> Config:
        """Fill in the defaults that depend on the task.

        Args:
            time_limit: The env's maximum episode length, if it has one.
            **fixed: Algorithm settings that the env or a `start_from` policy dictates.
        """
        run = self.run
        context = self._create_defaults_context(fixed)
        defaults = self.algorithm.get_task_defaults(shape, context)
        if run.demonstrations:
            defaults |= self.algorithm.get_imitation_defaults(context)
        algorithm = self.algorithm.as_dict() | defaults | self.algorithm.get_explicit() | fixed
        automatic = frozenset(
            name for name in _DERIVED_SETTINGS if getattr(run, name) == getattr(RunSettings, name)
        )
        if self.has_auto_steps:
            automatic |= {"steps"}
        run_defaults = _compute_intervals(run, self.algorithm) | {
            "eval_max_steps": max(time_limit or 0, MIN_EVAL_MAX_STEPS)
        }
        run_defaults["eval_episodes"] = EVAL_EPISODES
        derived = {
            *self.algorithm.step_dependent
        } - fixed.keys() | _INITIAL_SETTINGS & algorithm.keys()
        derived -= self.algorithm.get_explicit().keys()
        config = Config(run, type(self.algorithm)(**algorithm), automatic | derived)
        changes = {name: run_defaults[name] for name in automatic & run_defaults.keys()}
        return config.replace_run(**changes)._validate_update_count()

    def _create_defaults_context(self, fixed: dict[str, Any]) -> DefaultsContext:
        values: dict[str, Any] = {"memory": "none"} | self.algorithm.as_dict() | fixed
        return DefaultsContext(
            steps=self.run.steps,
            expected_steps=_estimate_expected_steps(self.run),
            is_default_preset=self.run.preset == "default",
            has_auto_steps=self.has_auto_steps,
            is_fine_tuning="hidden" in fixed,  # only an initial policy dictates the architecture
            prefill=values.get("prefill", 0),
            has_constraints=bool(values.get("cost_limit")),
            images=values["images"],
            memory=values["memory"],
        )


def format_toml(table: dict[str, Any]) -> str:
    """Serialize `table` in the format that `read_config` reads."""
    return tomli_w.dumps(replace_leaves(table, None, NONE_MARKER))


def _estimate_expected_steps(run: RunSettings) -> int:
    return min(run.steps, MAX_EXPECTED_STEPS) if math.isfinite(run.stop_at) else run.steps


def _compute_intervals(run: RunSettings, algorithm: AlgorithmSettings) -> dict[str, int]:
    steps = _estimate_expected_steps(run)
    # An evaluation env or a constraint needs model selection, and so more evaluations.
    selects_best = run.has_eval_env or algorithm.cost_limits
    eval_every = max(steps // 10, 1) if selects_best else max(steps // 5, 50_000)
    return {"log_every": max(steps // 200, min(steps // 20, 500), 1), "eval_every": eval_every}


def merge_settings(config: str | os.PathLike[str] | None = None, **flags: Any) -> UnresolvedConfig:
    """Merge and validate the settings of a preset, a TOML file and keyword arguments.

    Args:
        config: Path of a TOML file.
        **flags: Settings that override the file. `algo` is a name, or an `AlgorithmSettings`
            instance whose explicit fields are merged too.
    """
    if isinstance(algorithm := flags.get("algo"), AlgorithmSettings):
        flags = algorithm.get_explicit() | flags | {"algo": algorithm.name}
    explicit, automatic = read_config(config) if config else ({}, {})
    merged: dict[str, Any] = explicit | ({"steps": AUTO} if "steps" in automatic else {}) | flags
    if has_auto_steps := is_auto(merged.get("steps")):
        del merged["steps"]

    algo = RunSettings.convert("algo", merged.get("algo", RunSettings.algo))
    preset = RunSettings.convert("preset", merged.get("preset", RunSettings.preset))
    if algo not in PRESETS[preset]:
        presets = ", ".join(name for name in PRESETS if algo in PRESETS[name])
        raise SettingsError(f"{algo} has no preset {preset!r}. Valid presets: {presets}.")
    merged = PRESETS[preset][algo] | merged

    run_names, algorithm_names = RunSettings.get_specs(), ALGORITHMS[algo].get_specs()
    for name in merged.keys() - run_names - algorithm_names.keys():
        if algorithms := [other for other, cls in ALGORITHMS.items() if name in cls.get_specs()]:
            raise SettingsError(
                f"{name} is a setting of {' and '.join(algorithms)}, not of {algo}. "
                f"Remove it, or set algo to {algorithms[0]}."
            )
        hint = suggest_setting(name, [*run_names, *algorithm_names])
        raise SettingsError(f"Unknown setting {name!r}. {hint}")
    return UnresolvedConfig(
        RunSettings(**{name: merged[name] for name in run_names if name in merged}),
        ALGORITHMS[algo](**{name: merged[name] for name in algorithm_names if name in merged}),
        has_auto_steps,
    )


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def read_config(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read a TOML file, whose keys may be spelled like flags (`num-envs`).

    Returns:
        The explicit settings and the automatic ones. A setting is automatic if `AUTOMATIC_TABLE`
        lists it with the same value, which shows that the user has not edited it.
    """
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. Write one `name = value` per line, with strings "
            "in straight quotes, Windows paths in 'single' quotes, and only ASCII spaces."
        ) from None
    table = upgrade_config({name.replace("-", "_"): value for name, value in table.items()})
    marked = RunSettings.convert("env_kwargs", table.pop(AUTOMATIC_TABLE, {}))
    step_dependent = {name for cls in ALGORITHMS.values() for name in cls.step_dependent}
    step_dependent |= {"steps", *_INITIAL_SETTINGS}
    # TOML assigns a line appended to the file to this last table. Treat it as a top-level setting.
    for name in marked.keys() - _DERIVED_SETTINGS - (step_dependent & table.keys()):
        table[name.replace("-", "_")] = marked.pop(name)
    table = replace_leaves(table, NONE_MARKER, None)
    automatic = {
        name: table.pop(name) for name, value in marked.items() if table.get(name) == value
    }
    return table, automatic
