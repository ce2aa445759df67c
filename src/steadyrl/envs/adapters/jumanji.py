"""Jumanji's envs as `CompiledEnv`s. Workers load this, so JAX is imported lazily.

For routing, packing and scheduling, the observation is regrouped by entity. A field that holds an
entity's index, such as the current city, becomes a flag on that entity.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl.envs import registry
from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.errors import EnvError, format_suggestion

type Observation = dict[str, Any]


def _flag_entity(index: Any, rows: Any) -> Any:
    return index == np.arange(len(rows))


def _regroup_tsp(x: Observation) -> Observation:
    is_current = _flag_entity(x["position"], x["coordinates"])
    is_first = _flag_entity(x["trajectory"][0], x["coordinates"])
    cities = {"coordinates": x["coordinates"], "is_current": is_current, "is_first": is_first}
    return {
        "cities": cities,
        "position": is_current @ x["coordinates"],
        "start": is_first @ x["coordinates"],
    }


def _regroup_cvrp(x: Observation) -> Observation:
    is_current, is_depot = (_flag_entity(i, x["coordinates"]) for i in (x["position"], 0))
    nodes = {name: x[name] for name in ("coordinates", "demands", "unvisited_nodes")}
    return {
        "nodes": nodes | {"is_current": is_current, "is_depot": is_depot},
        "position": is_current @ x["coordinates"],
        "depot": x["coordinates"][0],
        "capacity": x["capacity"],
    }


def _regroup_knapsack(x: Observation) -> Observation:
    items = {name: x[name] for name in ("weights", "values", "packed_items")}
    return {"items": items, "packed_weight": x["packed_items"] @ x["weights"]}


def _regroup_bin_pack(x: Observation) -> Observation:
    # The members of `ems` and `items` are arrays with one value per entity.
    spaces = x["ems"] | {"is_present": x["ems_mask"]}
    items = x["items"] | {"is_present": x["items_mask"], "is_placed": x["items_placed"]}
    return {"spaces": spaces, "items": items}


def _regroup_job_shop(x: Observation) -> Observation:
    is_pending, machines = x["ops_mask"], x["machines_remaining_times"]
    is_next = is_pending & (is_pending.cumsum(1) == 1)
    uses_machine = x["ops_machine_ids"][..., None] == np.arange(len(machines))[None, None]
    jobs = {
        "next_duration": (is_next * x["ops_durations"]).sum(1),
        "next_machine": (is_next[..., None] & uses_machine).any(1),
        "remaining_work": (is_pending * x["ops_durations"]).sum(1),
        "remaining_operations": is_pending.sum(1),
    }
    return {"jobs": jobs, "machines_remaining_times": machines}


# By class name. In the result of each function, a dict is an entity set.
REGROUPINGS: dict[str, Callable[[Observation], Observation]] = {
    "TSP": _regroup_tsp,
    "CVRP": _regroup_cvrp,
    "Knapsack": _regroup_knapsack,
    "BinPack": _regroup_bin_pack,
    "JobShop": _regroup_job_shop,
}


class JumanjiEnv:
    def __init__(self, env: Any) -> None:
        import jax
        from jumanji.specs import jumanji_specs_to_gym_spaces

        self.env = env
        self.regroup = REGROUPINGS.get(type(env.unwrapped).__name__)
        self.action_space = jumanji_specs_to_gym_spaces(env.action_spec)
        template = jax.eval_shape(self.reset, jax.random.key(0))[1]
        self.observation_space = _create_space(template)
        if self.regroup:
            # The comma keeps sets of equal length apart.
            self.entity_keys = [f"{key}," for key, x in template.items() if isinstance(x, dict)]

    def reset(self, key: Any) -> tuple[Any, Any]:
        import jax

        state, timestep = self.env.reset(jax.random.key_data(key))
        return state, self._convert_observation(timestep.observation)

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        state, timestep = self.env.step(state, action)
        # Several agents share one policy and the sum of their rewards.
        reward = timestep.reward.sum()
        is_last, is_truncated = timestep.last(), timestep.discount.any()
        observation = self._convert_observation(timestep.observation)
        return (
            state,
            observation,
            reward,
            is_last & ~is_truncated,
            is_last & is_truncated,
            timestep.extras or {},
        )

    def _convert_observation(self, observation: Any) -> Any:
        fields = _to_dicts(observation)
        return (
            self.regroup(fields) | {"action_mask": fields["action_mask"]}
            if self.regroup
            else fields
        )


def _to_dicts(value: Any) -> Any:
    """Convert nested NamedTuples and dataclasses."""
    if hasattr(value, "shape"):
        return value
    fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
    return {name: _to_dicts(child) for name, child in fields.items()}


def _create_space(template: Any) -> gym.Space[Any]:
    if isinstance(template, Mapping):
        return gym.spaces.Dict({name: _create_space(child) for name, child in template.items()})
    if template.dtype == np.bool_:
        return gym.spaces.Box(0, 1, template.shape, np.bool_)
    return gym.spaces.Box(-np.inf, np.inf, template.shape)


def _create_factory(task: str, kwargs: dict[str, Any]) -> Callable[[], Any]:
    jumanji = registry.import_library("jumanji")
    if task not in (tasks := jumanji.registered_environments()):
        raise EnvError(f"Jumanji has no {task!r}. {format_suggestion(task, tasks)}")
    return partial(jumanji.make, task, **kwargs)


def _is_jumanji_env(env: Any) -> bool:
    return any(cls.__module__ == "jumanji.env" for cls in type(env).__mro__)


ADAPTER = EnvAdapter(
    EnvKind.JAX, _is_jumanji_env, JumanjiEnv, prefix="jumanji", create_factory=_create_factory
)
