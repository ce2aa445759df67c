"""`check`: opens an env, collects random rollouts and runs every check."""

import math
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from steadyrl.env_checker import env_checks, rollout_checks
from steadyrl.env_checker.random_rollout import ROLLOUT_LENGTH, collect_random_steps
from steadyrl.env_checker.result import CheckMessage, CheckResult
from steadyrl.envs.factory import resolve_env_factory
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.errors import EnvError
from steadyrl.runs import trust
from steadyrl.runtime.resources import disable_gpu_preallocation
from steadyrl.runtime.signals import handle_signals
from steadyrl.settings import RunSettings

DEFAULT_STEPS = 10_000
DEFAULT_TIMEOUT_SECONDS = 10.0
REPLAYED_STEPS = 500
CONSTANT_ACTION_EPISODES = 10


def check(
    env: Any,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Any = (),
    ignore: Any = (),
    entities: Any = (),
    max_entities: int = 0,
    steps: int | None = None,
    seed: int = 0,
) -> CheckResult:
    """Check an env for problems that would stop or slow training.

    This steps the env with random legal actions and runs Gymnasium's env checker. An exception
    from the env's own code propagates unchanged, with its traceback.

    Args:
        env: Any env that `train` accepts.
        env_kwargs: Keyword arguments for the env's constructor.
        wrappers: Gymnasium wrappers to apply to the env.
        ignore: Observation keys to exclude.
        entities: Observation keys whose first axis lists interchangeable entities.
        max_entities: The maximum length of a Sequence observation.
        steps: The number of env steps. By default 10,000, with a timeout of 10 seconds.
        seed: The seed of the env and of the random actions.

    Returns:
        The messages (`remarks`), whether training can run (`ok`), the random policy's mean return
        (`random_return`) and the duration of a step (`step_seconds`).

    Raises:
        SettingsError: If an argument is invalid.
        EnvError: If the env cannot be found or is not supported.
    """
    settings = RunSettings(
        env_kwargs=env_kwargs or {},
        ignore=ignore,
        entities=entities,
        max_entities=max_entities,
        steps=DEFAULT_STEPS if steps is None else steps,
        seed=seed,
    )
    timeout = DEFAULT_TIMEOUT_SECONDS if steps is None else math.inf
    disable_gpu_preallocation()
    factory = trust.apply_wrappers(
        resolve_env_factory(env, settings.env_kwargs), settings, Path(), wrappers
    )
    with handle_signals(), open_envs(factory) as envs:
        return _run_checks(envs, settings.steps, settings.seed, timeout)


def _run_checks(envs: EnvManager, steps: int, seed: int, timeout: float) -> CheckResult:
    properties, env_name = envs.properties, envs.name
    action_text = str(properties.spaces.actions.space)
    if properties.spaces.masked:
        action_text += ", with masks"
    messages = [CheckMessage("ok", "actions", textwrap.shorten(action_text, 200))]
    messages += env_checks.check_entities(properties)
    try:
        messages += [*env_checks.check_shared_state(envs), *env_checks.check_hindsight(properties)]
        batch = envs.open_train_batch(ROLLOUT_LENGTH, 1)
        summary = collect_random_steps(batch, steps, seed, timeout)
        replay_steps = min(len(summary.rewards), REPLAYED_STEPS)
        replay = collect_random_steps(batch, replay_steps, seed, timeout / 2)
        lengths = set(summary.lengths)
        if len(lengths) == 1:
            # A random policy may always fail at the same step. Constant actions distinguish that
            # from a time limit.
            extra_steps = CONSTANT_ACTION_EPISODES * max(lengths)
            constant_summary = collect_random_steps(
                batch, extra_steps, seed, timeout / 2, constant_action=True
            )
            lengths |= set(constant_summary.lengths)
    except EnvError as error:
        # The rest of the error message only recommends `steadyrl check`.
        cause = str(error).partition(" Nothing was learned")[0]
        messages += [CheckMessage("error", "steps", cause), *env_checks.check_gymnasium_api(envs)]
        return CheckResult(env_name, tuple(messages))
    step_seconds = float(np.median(summary.step_seconds))
    messages += [
        *rollout_checks.check_observations(summary),
        *rollout_checks.check_rewards(summary),
        rollout_checks.check_episodes(summary, properties.time_limit, len(lengths) == 1),
        rollout_checks.check_seeding(summary, replay),
        env_checks.check_speed(step_seconds, properties),
        *env_checks.check_gymnasium_api(envs),
        *rollout_checks.check_random_return(summary),
    ]
    random_return = fmean(summary.returns) if summary.returns else None
    return CheckResult(env_name, tuple(messages), random_return, step_seconds)
