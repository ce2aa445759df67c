"""EnvPool, as a Gymnasium vector env that can be seeded at `reset`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from steadyrl.envs import registry
from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.envs.adapters.unsupported import reject_multi_agent
from steadyrl.envs.goals import FUNCTION_NAMES
from steadyrl.envs.wrapper_chain import describe_reward_clipping, replace_core
from steadyrl.errors import EnvError, format_suggestion
from steadyrl.spaces import MASK_KEY

_BOOKKEEPING_KEYS = ("env_id", "players", "elapsed_step")


class EnvPool(VectorEnv[Any, Any, Any]):
    """An EnvPool accepts a seed only at construction, so each `reset` creates a new pool."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.config = pool, pool.spec.config
        if self.config.max_num_players > 1:
            reject_multi_agent(pool)
        if pool.is_async:
            raise EnvError("This EnvPool is asynchronous. Leave batch_size equal to num_envs.")
        self.num_envs = len(pool.all_env_ids)
        self.single_observation_space = pool.spec.gymnasium_observation_space
        self.single_action_space = pool.spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        # Every pool declares next-step resets, even those that reset in the same step.
        is_same_step = getattr(self.config, "auto_reset", False)
        mode = AutoresetMode.SAME_STEP if is_same_step else AutoresetMode.NEXT_STEP
        self.metadata = {"autoreset_mode": mode}
        has_lives = "info:lives" in pool.spec.state_array_spec
        self.lives_end_episodes = has_lives and getattr(self.config, "episodic_life", False)
        self.stack_size = getattr(self.config, "stack_num", 1)
        if getattr(self.config, "reward_clip", False):
            self.score_distortion = describe_reward_clipping("reward_clip")
        for name in FUNCTION_NAMES:  # users attach these to a pool
            if hasattr(pool, name):
                setattr(self, name, getattr(pool, name))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        base_seed = self.config.seed + sum(self.config.env_seed)
        changes = {"seed": (base_seed + seed) % 2**30, "env_seed": []}
        if self.lives_end_episodes:
            changes["episodic_life"] = False
        self.pool = type(self.pool)(type(self.pool.spec)(self.config._replace(**changes)))
        observations, info = self.pool.reset()
        return observations, _convert_info(info)

    def step(self, actions: Any) -> Any:
        *results, info = self.pool.step(actions)
        return *results, _convert_info(info)


def _convert_info(info: dict[str, Any]) -> dict[str, Any]:
    return {
        MASK_KEY if key == "legal_action_mask" else key: value
        for key, value in info.items()
        if key not in _BOOKKEEPING_KEYS
    }


def _create_pool(task: str, kwargs: dict[str, Any], num_envs: int, is_wrapped: bool) -> Any:
    envpool = registry.import_library("envpool")
    config_fields = envpool.make_spec(task).config._fields
    if "reward_clip" in config_fields:
        kwargs = {"reward_clip": False, "episodic_life": True} | kwargs
    if "auto_reset" in config_fields and is_wrapped:  # Gymnasium's wrappers need next-step resets
        kwargs = {"auto_reset": False} | kwargs
    for key in kwargs.keys() - {*config_fields, "render_mode"}:
        raise EnvError(f"{task} has no argument {key!r}. {format_suggestion(key, config_fields)}")
    return envpool.make_gymnasium(task, num_envs=num_envs, **kwargs)


def _create_factory(task: str, kwargs: dict[str, Any]) -> Callable[..., Any]:
    if task not in (tasks := registry.import_library("envpool").list_all_envs()):
        raise EnvError(f"EnvPool has no {task!r}. {format_suggestion(task, tasks)}")
    return partial(_create_pool, task, kwargs)


def _is_pool(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "all_env_ids")


def _adapt_env(envs: Any) -> Any:
    return replace_core(envs, EnvPool(envs.unwrapped))


ADAPTER = EnvAdapter(
    EnvKind.VECTOR, _is_pool, _adapt_env, prefix="envpool", create_factory=_create_factory
)
