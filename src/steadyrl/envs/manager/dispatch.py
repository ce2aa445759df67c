"""Opens an env, and creates the manager for its interface."""

import contextlib
from dataclasses import replace
from typing import Any

from steadyrl.envs.adapters import EnvKind
from steadyrl.envs.cost_step import CostStepError
from steadyrl.envs.factory import EnvFactory, resolve_env_factory
from steadyrl.envs.instance_pool import InstanceLimitError, InstancePool
from steadyrl.envs.manager.base import EnvManager
from steadyrl.envs.manager.gym_manager import GymEnvManager
from steadyrl.envs.manager.jax_manager import JaxEnvManager
from steadyrl.envs.manager.vector_manager import VectorEnvManager
from steadyrl.envs.watchdog import Watchdog

_MANAGER_CLASSES: dict[EnvKind, type[EnvManager]] = {
    EnvKind.SINGLE: GymEnvManager,
    EnvKind.VECTOR: VectorEnvManager,
    EnvKind.JAX: JaxEnvManager,
}


def open_envs(
    env: Any,
    kwargs: dict[str, Any] | None = None,
    again: bool = False,
    watchdog: Watchdog | None = None,
) -> EnvManager:
    """Open the first instance of `env`, and return its manager, which the caller must close.

    Args:
        again: Whether this env has opened before. If so, a failure is not caused by its code or
            `kwargs`, and is raised as an `InstanceLimitError`.
        watchdog: A watchdog to share, which the manager does not close. By default, a new one.
    """
    factory = resolve_env_factory(env, kwargs)
    try:
        return _open_manager(factory, again, watchdog)
    except CostStepError:  # only a step shows how many values it returns
        if factory.returns_cost:
            raise
    return _open_manager(replace(factory, returns_cost=True), again, watchdog)


def _open_manager(factory: EnvFactory, again: bool, watchdog: Watchdog | None) -> EnvManager:
    try:
        first_env, kind = factory.open_with_kind()
    except Exception as error:
        if not again:
            raise
        raise InstanceLimitError(0, repr(error)) from error
    pool = InstancePool(factory.open)
    pool.idle = [first_env]
    pool.instances = [] if factory.is_user_owned else [first_env]
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(pool.close)
        if watchdog is None:
            watchdog = Watchdog()
            exit_stack.callback(watchdog.close)
        envs = _MANAGER_CLASSES[kind](factory, pool, watchdog)
        envs.exit_stack = exit_stack.pop_all()
    return envs
