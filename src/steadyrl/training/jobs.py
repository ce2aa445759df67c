"""Creates a `Job` from user arguments, for a new run or a resumed one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from steadyrl.console import print_status
from steadyrl.engine import sharding
from steadyrl.envs.batch import EnvChange
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.envs.wrappers import WrapperSpec
from steadyrl.errors import SettingsError, import_optional
from steadyrl.policy.network import Architecture
from steadyrl.policy.policy import Policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.runs import directory, trust
from steadyrl.runs.env_changes import decode_env_changes
from steadyrl.runs.stored import StoredRun
from steadyrl.runtime.compiler import configure_jax
from steadyrl.settings import RESUMABLE, RunSettings, merge_settings
from steadyrl.settings.config import is_auto
from steadyrl.settings.env_kwargs import to_storable
from steadyrl.settings.schema import UNNAMED
from steadyrl.storage import handle_read_errors, load_tensors
from steadyrl.training.auto_steps import get_resumed_budget
from steadyrl.training.plan import Job, plan_job, resolve_devices
from steadyrl.training.sources import SOURCE_SETTINGS, Sources

# `resume` accepts these only because config.toml cannot store Python objects, and must not run
# untrusted code. Their values cannot change.
_REPEATABLE_SETTINGS = ("wrappers", "eval_env", "env_kwargs", "eval_env_kwargs", "demonstrations")


def create_env_factory(env: Any, config: Any, settings: dict[str, Any]) -> EnvFactory:
    """Create the factory for `env` or, if that is None, for the env in the `config` file."""
    unmerged = ("env_kwargs", "eval_env", "eval_env_kwargs")  # kept separate from the file's values
    overrides = {name: value for name, value in settings.items() if name not in unmerged}
    recorded = merge_settings(config, **overrides).run
    if "eval_env" in settings and settings["eval_env"] in ("", None):
        recorded = replace(recorded, eval_env="")
    if env is None and not recorded.env:
        raise SettingsError("No env was given. Specify one, such as CartPole-v1.")
    config_path = Path(config or "")
    if "env_kwargs" not in settings:
        factory = trust.create_recorded_factory(recorded, config_path, env)
    else:
        env = trust.require_trusted_name(recorded, config_path) if env is None else env
        factory = trust.create_trusted_factory(
            env, RunSettings.convert("env_kwargs", settings["env_kwargs"])
        )
    return trust.complete_factory(factory, env, recorded, config_path, settings)


@contextmanager
def open_new_job(
    env: Any,
    config: Any,
    output_directory: Any,
    torso: TorsoFactory | None,
    settings: dict[str, Any],
) -> Iterator[tuple[Job, EnvManager]]:
    """Plan a new job and open its envs, without writing to `output_directory`."""
    start_from = settings.get("start_from")
    if isinstance(start_from, StoredRun):
        torso = torso or start_from.torso
    if not isinstance(start_from, str | os.PathLike | Policy | None):
        raise SettingsError(
            f"start_from must be a Policy, a Run, or the path of a run or a policy file, not "
            f"{start_from!r:.80}."
        )
    initial_policy = start_from if isinstance(start_from, Policy) else None
    if initial_policy or ("start_from" in settings and not start_from):
        settings = settings | {"start_from": ""}
    requested = merge_settings(config, **settings)
    if output_directory is not None and sharding.is_primary_process():
        directory.check_unused(Path(output_directory))
    if requested.run.seeds > 1 and sharding.get_process_count() > 1:
        raise SettingsError(
            f"seeds={requested.run.seeds} is not supported in a distributed run. Launch each seed "
            "separately."
        )
    if requested.run.demonstrations and sharding.get_process_count() > 1:
        raise SettingsError(
            "demonstrations are not supported in a distributed run. Clone them in one process "
            "with steps=0, then pass that run as start_from."
        )
    _prepare_runtime(requested.run)
    sources = Sources.from_settings(requested.run, Path(config or ""), settings)
    with open_envs(create_env_factory(env, config, settings)) as envs:
        job = plan_job(requested, envs.factory, envs.properties, torso, initial_policy, sources)
        job = resolve_devices(job, envs.properties)
        job = replace(job, path=Path(output_directory) if output_directory else None)
        if sharding.is_primary_process():
            for warning in job.warnings:
                print_status(warning)
        yield job, envs


@contextmanager
def open_resumed_job(
    stored_run: StoredRun,
    env: Any,
    torso: TorsoFactory | None,
    settings: dict[str, Any],
    has_trainer: bool = False,
) -> Iterator[tuple[Job, EnvManager]]:
    """Create the job that continues `stored_run`, and open its envs.

    Args:
        has_trainer: Whether the user has `Trainer.envs`, and so can repeat env changes that
            cannot be restored.
    """
    repeated = {name: settings[name] for name in _REPEATABLE_SETTINGS if name in settings}
    changes = {name: value for name, value in settings.items() if name not in repeated}
    for name in changes.keys() - set(RESUMABLE):
        # Raises a more specific error if `name` is not a setting.
        merge_settings(algo=stored_run.config.run.algo, **{name: changes[name]})
        raise SettingsError(
            f"{name} cannot change when resuming; {', '.join(RESUMABLE)} can. "
            f"To change it, start a new run with start_from={str(stored_run.path)!r}."
        )
    if starts_auto_steps := is_auto(changes.get("steps")):
        del changes["steps"]
    config = stored_run.config.apply_resume_changes(**changes)
    run, architecture = config.run, Architecture.from_settings(config.algorithm)
    trained_steps, use_mask, env_changes = 0, True, tuple[EnvChange, ...]()
    checkpoint_count = 0
    for path in (seed.path / directory.CHECKPOINT for seed in stored_run.seeds):
        if path.exists():
            checkpoint_count += 1
            with handle_read_errors(path, "checkpoint"):
                header = load_tensors(path, "checkpoint", header_only=True)[1]
                seed_steps = header["log"]["update_count"] * config.algorithm.batch_size
                trained_steps = max(trained_steps, seed_steps)
                architecture = architecture.replace_encoding(header["architecture"])
                use_mask = architecture.strict_env or header["spaces"]["masked"]
                records = header["env_changes"]
                names = ", ".join(map(repr, dict.fromkeys(record["name"] for record in records)))
                restored = decode_env_changes(records)
            if restored is None:
                _report_lost_changes(stored_run.path, names, has_trainer)
            env_changes = restored or ()
    if starts_auto_steps and (stored_run.finished or not config.has_auto_steps):
        config = config.extend_auto_steps(max(get_resumed_budget(trained_steps), RunSettings.steps))
    if not config.has_auto_steps and run.steps <= trained_steps - config.algorithm.batch_size:
        raise SettingsError(
            f"steps={run.steps} is the new total, but {stored_run.path} has already trained for "
            f"{trained_steps:,} steps. For {run.steps:,} more, set "
            f"steps={trained_steps + run.steps}."
        )
    _prepare_runtime(run)
    config_path = stored_run.path / directory.CONFIG
    env_kwargs = RunSettings.convert("env_kwargs", repeated.get("env_kwargs", {}))
    factory = trust.create_recorded_factory(run, config_path, env, env_kwargs, True)
    factory = trust.complete_factory(factory, env, run, config_path, repeated, resuming=True)
    _check_settings_unchanged(run, factory, repeated, stored_run.path)
    factory = factory.replace_checks(strict=architecture.strict_env, use_mask=use_mask)
    # A checkpoint holds all that training needs of the demonstrations.
    source_settings = SOURCE_SETTINGS if checkpoint_count < run.seeds else ("baseline",)
    sources = Sources.from_settings(run, config_path, settings, source_settings)
    config = config.replace_run(**_get_current_names(run, factory) | sources.names)
    with open_envs(factory) as envs:
        if not checkpoint_count:
            spaces = envs.properties.spaces
            encodings: dict[str, Any] = {"origin": spaces.origin, "entities": spaces.entities}
            architecture = replace(architecture, ignored=factory.ignored, **encodings)
        job = Job(
            config.refresh_task_defaults(envs.properties.spaces.shape),
            factory,
            architecture,
            torso or stored_run.torso,
            path=stored_run.path,
            modified_globals=envs.properties.modified_globals,
            env_changes=env_changes,
            sources=sources.read_log(architecture.apply_encoding(envs.properties.spaces)),
        )
        yield resolve_devices(job, envs.properties), envs


def _report_lost_changes(path: Path, names: str, has_trainer: bool) -> None:
    problem = (
        f"The envs of {path} were changed through trainer.envs ({names}). The changes cannot be "
        "restored, because an argument was a Python object or they were made on another machine."
    )
    if not has_trainer:
        raise SettingsError(f"{problem} Continue with steadyrl.Trainer.resume, and repeat them.")
    print_status(f"{problem} Repeat them before calling advance.")


def _check_settings_unchanged(
    run: RunSettings, factory: EnvFactory, repeated: dict[str, Any], path: Path
) -> None:
    """Raise if a `repeated` setting differs from its value in `run`. A moved file is allowed."""

    def is_same_name(recorded: str, name: str) -> bool:
        return UNNAMED in (recorded, name) or trust.is_same_env_name(recorded, name)

    def reject_change(setting: str, recorded: Any) -> NoReturn:
        raise SettingsError(
            f"{setting} cannot change when resuming: the recorded value is {recorded!r}. To change "
            f"it, start a new run with start_from={str(path)!r}."
        )

    wrappers = [
        WrapperSpec.from_argument(x) if x != UNNAMED else WrapperSpec(x, {}) for x in run.wrappers
    ]
    if len(wrappers) != len(factory.wrappers) or not all(
        is_same_name(old.name, new.name)
        and (UNNAMED in (old.name, new.name) or old.kwargs == new.kwargs)
        for old, new in zip(wrappers, factory.wrappers, strict=True)
    ):
        reject_change("wrappers", run.wrappers)
    eval_name = (factory.eval_factory.name if factory.eval_factory else "") or UNNAMED
    if repeated.get("eval_env") and not (run.eval_env and is_same_name(run.eval_env, eval_name)):
        reject_change("eval_env", run.eval_env)
    if "demonstrations" in repeated and not run.demonstrations:
        reject_change("demonstrations", "")
    for setting in repeated.keys() & {"env_kwargs", "eval_env_kwargs"}:
        recorded = getattr(run, setting)
        if recorded | to_storable(RunSettings.convert(setting, repeated[setting])) != recorded:
            reject_change(setting, recorded)


def _get_current_names(run: RunSettings, factory: EnvFactory) -> dict[str, Any]:
    """Return the env and wrapper names for config.toml. Unnamed objects keep the recorded name."""
    pairs = zip(run.wrappers, factory.wrappers, strict=True)
    names = {
        "env": factory.name or run.env,
        "wrappers": [old if new.name == UNNAMED else str(new) for old, new in pairs],
    }
    if run.eval_env and factory.eval_factory:
        names["eval_env"] = factory.eval_factory.name or run.eval_env
    return names


def _prepare_runtime(run: RunSettings) -> None:
    """Configure JAX and check optional dependencies, before the env can initialize JAX itself."""
    configure_jax()
    if run.device == "cpu":
        sharding.restrict_to_cpu()
    if run.tensorboard:
        import_optional("tensorboardX", "tensorboard")
