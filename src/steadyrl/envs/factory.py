"""Resolves a user's `env` argument to an `EnvFactory`, without opening an env."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils.env_checker import data_equivalence

from steadyrl.envs import registry
from steadyrl.envs.adapters import ADAPTERS, EnvAdapter, EnvKind, find_adapter
from steadyrl.envs.cost_step import add_cost_wrapper
from steadyrl.envs.wrappers import WrapperSpec
from steadyrl.errors import EnvError


@dataclass(frozen=True)
class EnvFactory:
    """Describes how to construct, adapt and wrap an env."""

    make: Callable[..., Any]
    label: str = "env"
    name: str = ""  # resolves to this env again; "" for an object that only the Python API can pass
    kwargs: dict[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None  # set for a registered id with no `env_kwargs`
    is_resizable: bool = False  # `make(num_envs, is_wrapped)` returns a vector env of any size
    is_user_owned: bool = False  # `make` returns the user's single instance, which is never closed
    wrappers: tuple[WrapperSpec, ...] = ()
    ignored: tuple[str, ...] = ()  # observation keys to exclude
    entities: tuple[str, ...] = ()  # observation keys that list entities
    max_entities: int = 0
    eval_factory: EnvFactory | None = None  # set if evaluation uses a different env
    use_mask: bool = True  # False: any action mask outside the observation is ignored
    strict: bool = True  # False: checks that would reject the env only warn, as older runs need
    returns_cost: bool = False  # whether `step` returns six values, as in Safety-Gymnasium
    # Sent to child processes with the factory, because they import only the built-in adapters.
    adapters: tuple[EnvAdapter, ...] = field(default_factory=lambda: tuple(ADAPTERS))

    def open(self, num_envs: int = 1) -> Any:
        return self.open_with_kind(num_envs)[0]

    def open_with_kind(self, num_envs: int = 1) -> tuple[Any, EnvKind]:
        """Return the adapted and wrapped env, and the interface that it implements."""
        env = self.make(num_envs, bool(self.wrappers)) if self.is_resizable else self.make()
        adapter = find_adapter(env, self.adapters)
        env = adapter.adapt(env)
        if self.returns_cost:
            env = add_cost_wrapper(env)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env, adapter.kind

    def replace_checks(self, **options: bool) -> EnvFactory:
        """Return a copy with new values of `use_mask` or `strict`, also in `eval_factory`."""
        eval_factory = self.eval_factory.replace_checks(**options) if self.eval_factory else None
        return replace(self, eval_factory=eval_factory, **options)  # type: ignore[arg-type]

    def get_constructor(self) -> Any:
        """Return the class or function that receives the `env_kwargs`, or None if unknown."""
        if getattr(self.make, "func", None) is not registry.build_env:
            return None
        target = self.make.args[0]  # type: ignore[attr-defined]
        target = registry.resolve_name(target) if isinstance(target, str) else target
        if not isinstance(target, EnvSpec):
            return target
        entry_point = target.entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def resolve_env_factory(env: Any, kwargs: Mapping[str, Any] | None = None) -> EnvFactory:
    kwargs = dict(kwargs or {})
    if isinstance(env, EnvFactory):
        return env
    if isinstance(env, str):
        metadata = {
            "name": registry.to_absolute_name(env),
            "label": env.rpartition(":")[2],
            "kwargs": copy_containers(kwargs),
        }
        return replace(_resolve_env_name(env, kwargs), **metadata)
    if is_factory(env):
        label = getattr(env, "__name__", "env").strip("<>")
        return EnvFactory(
            partial(registry.build_env, env, **kwargs),
            label,
            registry.get_qualified_name(env),
            copy_containers(kwargs),
        )
    if kwargs:
        raise EnvError(
            "env_kwargs cannot change an existing env instance. Pass its class or a factory."
        )
    label = getattr(getattr(env, "spec", None), "id", type(env).__name__)
    if find_adapter(env).kind == EnvKind.SINGLE and _is_copyable(env):
        return EnvFactory(partial(copy.deepcopy, env), label)
    return EnvFactory(partial(_return_instance, env), label, is_user_owned=True)


def is_factory(env: Any) -> bool:
    return inspect.isclass(env) or (callable(env) and not hasattr(env, "action_space"))


def _resolve_env_name(name: str, kwargs: dict[str, Any]) -> EnvFactory:
    def create_adapter_factory(adapter: EnvAdapter, task: Any) -> EnvFactory:
        assert adapter.create_factory
        return EnvFactory(
            adapter.create_factory(task, kwargs), is_resizable=adapter.kind == EnvKind.VECTOR
        )

    prefix, separator, task = name.partition(":")
    for adapter in ADAPTERS:
        if separator and prefix and adapter.prefix == prefix:
            return create_adapter_factory(adapter, task)
    target = registry.resolve_name(name)
    if not isinstance(target, EnvSpec):
        if not is_factory(target):
            return resolve_env_factory(target, kwargs)
        return EnvFactory(partial(registry.build_env, registry.to_absolute_name(name), **kwargs))
    for adapter in ADAPTERS:
        if adapter.entry_point and str(target.entry_point).startswith(adapter.entry_point):
            return create_adapter_factory(adapter, target)
    return EnvFactory(
        partial(registry.build_env, target, **kwargs), spec=None if kwargs else target
    )


def copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, since an env may mutate arguments that the run must record."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if type(value) is list else value


def _return_instance(env: Any) -> Any:
    return env


def _is_copyable(env: Any) -> bool:
    """Return whether `env` can be deep-copied. Raise if the copy behaves differently."""
    try:
        clone = copy.deepcopy(env)
    except Exception:  # it holds a socket, a lock or a license, so it is the only instance
        return False
    if not isinstance(getattr(env, "unwrapped", env), gym.utils.EzPickle):
        return True
    # An EzPickle copy is rebuilt from the constructor arguments, and loses any later change.
    clone.action_space.seed(0)
    actions = [clone.action_space.sample() for _ in range(5)]
    trajectories = [
        (instance.reset(seed=0)[0], [instance.step(action)[:2] for action in actions])
        for instance in (env, clone)
    ]
    clone.close()
    if not data_equivalence(trajectories[0], trajectories[1]):
        raise EnvError(
            "A deep copy of this env instance behaves differently from the original. Pass a "
            "factory instead, such as `lambda: MyEnv(...)`."
        )
    return True
