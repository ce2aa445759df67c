"""The public functions `train`, `resume` and `evaluate`."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steadyrl.console import format_command, print_status, use_pipe_safe_streams
from steadyrl.costs import COST_KEY
from steadyrl.diagnostics import diagnose
from steadyrl.engine import sharding
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.errors import SettingsError
from steadyrl.evaluation import MAX_EVAL_ENVS, Evaluation, count_eval_envs, evaluate_policy
from steadyrl.evaluation.controller import ControlledBatch
from steadyrl.plots.learning_curve import save_curve
from steadyrl.policy.policy import Policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.run import Run
from steadyrl.runs import directory
from steadyrl.runs.controllers import (
    create_controller_env_factory,
    is_stored_policy,
    load_controller,
)
from steadyrl.runs.policy_source import PolicySource
from steadyrl.runtime.signals import handle_signals
from steadyrl.settings import A2C, AlgorithmSettings, RunSettings
from steadyrl.settings.config import MIN_EVAL_MAX_STEPS
from steadyrl.settings.run import EVAL_EPISODES, parse_episode_count
from steadyrl.spaces.info import append_scalar_entries
from steadyrl.training.events import Callback, to_callback_list
from steadyrl.training.jobs import open_new_job, open_resumed_job
from steadyrl.training.plan import Job
from steadyrl.training.seeds import run_seeds

type PathLike = str | os.PathLike[str]


def train(
    env: Any = None,
    *,
    algo: str | AlgorithmSettings | None = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    torso: TorsoFactory | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a policy and save it in a new run directory.

    Args:
        env: A Gymnasium id, `module:Id` or `file.py:Name`; an env instance, class or factory; a
            vector env; or a `CompiledEnv`. Optional if `config` names the env.
        algo: "a2c" (the default), "ppo", "dqn" or "sac", or an algorithm's settings, such as
            `PPO(learning_rate=1e-3)`.
        config: Path of a TOML file of settings, such as the config.toml of an earlier run.
            Keyword arguments override it.
        out: The run directory, which must be empty or not exist. Defaults to a new directory
            under `runs/`.
        callback: A function, or a list of functions, called with the `Metrics` of each logged
            row. Returning True stops training.
        torso: A factory for an Equinox module that replaces the hidden layers.
        progress: Whether to print progress and diagnostic findings to stderr.
        **settings: Any setting in docs/settings.md, such as `steps`, `seed` or `preset`.

    Returns:
        The finished run.

    Raises:
        SettingsError: A setting is unknown, invalid, or incompatible with the env.
        EnvError: The env cannot be created, or violates its API or its spaces.
        StorageError: `out` is not empty, or a file cannot be read or written.
        DivergedError: Training produced non-finite values.
        Interrupted: A signal stopped training. `resume` continues the run.
    """
    callbacks = to_callback_list(callback)
    if algo:
        settings = settings | {"algo": algo}
    if out is None and sharding.get_process_count() > 1:
        raise SettingsError(
            "out is required in a distributed run. Pass the same directory to every process."
        )
    with (
        handle_signals(),
        use_pipe_safe_streams(),
        open_new_job(env, config, out, torso, settings) as (job, envs),
    ):
        path = job.path or directory.create_numbered_directory(f"{envs.name}-{job.config.run.algo}")
        try:
            return _train_and_report(
                replace(job, path=path), envs, callbacks, progress, is_new_run=True
            )
        finally:
            if out is None and not (path / directory.CONFIG).exists():  # training never started
                shutil.rmtree(path, ignore_errors=True)


def resume(
    run: PathLike | Run,
    *,
    env: Any = None,
    callback: Callback | Sequence[Callback] | None = None,
    torso: TorsoFactory | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Continue a run from its checkpoint, or extend a finished run.

    A run directory cannot store Python objects. Pass `env`, `eval_env`, `wrappers`, `torso` and
    the values in `env_kwargs` or `eval_env_kwargs` again if they were Python objects.

    Args:
        run: A `Run`, or the path of a run directory.
        env: The env, in any form that `train` accepts. Defaults to the recorded env, if that is
            trusted on this machine (see docs/runs.md).
        callback: A function, or a list of functions, called with the `Metrics` of each logged
            row. Returning True stops training.
        torso: The torso factory that the run was trained with, if any.
        progress: Whether to print progress and diagnostic findings to stderr.
        **settings: New values for `steps` (the new total, or "auto"), `stop_at`,
            `max_seconds`, `workers`, `env_restarts`, `device`, `devices`, `checkpoint_seconds`,
            `save_every`, `tensorboard` or `baseline`. `wrappers`, `eval_env`, `env_kwargs`,
            `eval_env_kwargs` and `demonstrations` are also accepted, and must match the recorded
            values.

    Returns:
        The finished run, in the same directory.

    Raises:
        SettingsError: A setting cannot change on resume, or `steps` is below the number of
            steps already trained.
        EnvError: The env cannot be created, is not trusted, or violates its API or its spaces.
        StorageError: The run directory is missing, corrupt, or locked by another process.
        DivergedError: Training produced non-finite values.
        Interrupted: A signal stopped training. The run can be resumed again.
    """
    stored_run = run if isinstance(run, Run) else Run(run)
    callbacks = to_callback_list(callback)
    with (
        handle_signals(),
        use_pipe_safe_streams(),
        open_resumed_job(stored_run, env, torso, settings) as (job, envs),
    ):
        return _train_and_report(job, envs, callbacks, progress, is_new_run=False)


def _train_and_report(
    job: Job, envs: EnvManager, callbacks: list[Callback], progress: bool, is_new_run: bool
) -> Run:
    """Train every seed, then save the learning curve and print the diagnostic findings."""
    run_seeds(job, envs, callbacks, progress, is_new_run)
    run = Run(job.path or "", torso=job.torso)
    if sharding.is_primary_process():
        save_curve(run)
        if progress:
            for finding in diagnose(run):
                print_status(f"\n{finding}\n")
            if run.timed_out:
                command = format_command("resume", run.path)
                print_status(f"max_seconds stopped this run early. Continue with: {command}")
    # Without a barrier, the first process to exit would wait only 20 s for the others.
    sharding.wait_at_barrier()
    return run


def evaluate(
    policy: Any,
    env: Any = None,
    *,
    episodes: int = EVAL_EPISODES,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Any = None,
    torso: TorsoFactory | None = None,
    baseline: Any = None,
    cost_limit: float | dict[str, float] | str | None = None,
    max_entities: int = 0,
) -> Evaluation:
    """Evaluate a policy or a controller on episodes whose seeds training never uses.

    Args:
        policy: A `Policy`, a single-seed `Run`, or the path of a run directory or policy file. Or
            a controller: a function of one observation, an object with `act` and perhaps `reset`,
            or the name of either, such as `plant.py:pid`.
        env: The env, in any form that `train` accepts. Defaults to the run's evaluation env.
            Required for a controller, a `Policy`, and a policy file outside a run directory.
        episodes: The number of episodes.
        seed: Determines the seed of each episode, and of sampled actions.
        deterministic: Whether to take greedy actions. If False, actions are sampled.
        max_steps: The length at which an episode is truncated. Defaults to the run's
            `eval_max_steps` or, without a run, to the larger of the env's time limit and 10,000.
        env_kwargs: Keyword arguments for the env, merged over the recorded ones.
        wrappers: Gymnasium wrappers to apply, as for `train`. Defaults to the recorded ones.
        torso: The torso factory that the policy was trained with, if any.
        baseline: A controller or a policy, in any form that `policy` accepts, to evaluate on the
            same episode seeds.
        cost_limit: The limits to check the costs against, as for `train`. Defaults to the run's.
        max_entities: The maximum length of a Sequence observation. Defaults to the run's.

    Returns:
        The return, length and final `info` of each episode, with summary statistics.

    Raises:
        SettingsError: An argument is invalid, or the env's spaces differ from the policy's.
        EnvError: The env is missing, cannot be created, or is not trusted.
        StorageError: The policy cannot be read, or the run has several seeds.
    """
    is_policy = isinstance(policy, Policy) or is_stored_policy(policy)
    source = PolicySource.from_argument(policy, torso) if is_policy else None
    requested = RunSettings(
        eval_episodes=parse_episode_count(episodes), seed=seed, eval_max_steps=max_steps or 0
    )
    config = source.run.config if source and source.run else None
    cost_limits = A2C.convert("cost_limit", cost_limit)
    if cost_limit is None and config:
        cost_limits = config.algorithm.cost_limits
    if source:
        factory = source.create_env_factory(env, env_kwargs, wrappers)
    else:
        factory = create_controller_env_factory(env, env_kwargs, wrappers)
    max_entities = RunSettings.convert("max_entities", max_entities) or factory.max_entities
    with handle_signals(), open_envs(replace(factory, max_entities=max_entities)) as envs:
        spaces = source.policy.network.spaces if source else envs.properties.spaces
        info_layout = append_scalar_entries(None, cost_limits or (COST_KEY,))
        envs.bind_spaces(spaces.replace(info_layout=info_layout))
        default_max_steps = max(envs.properties.time_limit or 0, MIN_EVAL_MAX_STEPS)
        step_limit = requested.eval_max_steps or (
            config.run.eval_max_steps if config else default_max_steps
        )
        # A simulator may allow no more instances than training used. A controller needs only one.
        default_num_envs = MAX_EVAL_ENVS if source or envs.properties.is_vector else 1
        train_num_envs = config.algorithm.num_envs if config else default_num_envs
        batch = envs.open_eval_batch(count_eval_envs(requested.eval_episodes, train_num_envs))
        arguments = (requested.eval_episodes, requested.seed, step_limit)

        def open_controller(controller: Any) -> ControlledBatch:
            return ControlledBatch(envs, batch, load_controller(controller, envs.properties.spaces))

        controlled_baseline = None if baseline is None else open_controller(baseline)
        if source:
            result = evaluate_policy(batch, source.policy, *arguments, deterministic)
        else:
            result = open_controller(policy).evaluate(*arguments)
        result = result.apply_cost_limits(cost_limits)
        if controlled_baseline:
            return result.pair_with(controlled_baseline.evaluate(*arguments))
        return result
