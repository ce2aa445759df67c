"""Env properties that are known before any batch is opened."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steadyrl.envs.batch import get_env_attribute
from steadyrl.envs.goal_probe import GoalProbeResult
from steadyrl.envs.wrapper_chain import list_env_and_first_sub_env
from steadyrl.settings import TaskShape
from steadyrl.spaces import Spaces


@dataclass(frozen=True)
class EnvProperties:
    """The properties of an env that run planning depends on."""

    spaces: Spaces
    num_envs: int | None = None  # set if the env fixes the number of instances
    is_vector: bool = False  # whether it is a vector env
    jax_env: Any = None  # a CompiledEnv with the same dynamics
    time_limit: int | None = None
    reward_threshold: float | None = None  # the return that counts as solved
    step_seconds: float = 0.0
    # None unless the env has goals. Only hindsight calls it, since it runs `compute_reward`.
    probe_goals: Callable[[], GoalProbeResult] | None = None
    # Variables that the env may read, and whose current values a child process would lack.
    modified_globals: tuple[str, ...] = ()
    stack_size: int = 1  # number of stacked frames, if the env declares frame stacking

    @property
    def shape(self) -> TaskShape:
        byte_fields = [field for field in self.spaces.observations.fields if field.in_bytes]
        is_stacked = len(byte_fields) == 1 and byte_fields[0].shape[:1] == (self.stack_size,)
        frame_count = self.stack_size if is_stacked else 1
        has_image = any(field.image for field in byte_fields)
        return self.spaces.shape._replace(frames=frame_count if has_image else 0)


def get_stack_size(env: Any) -> int:
    """Return the `stack_size` of a FrameStackObservation, also inside a `SyncVectorEnv`, or 1."""
    candidates = list_env_and_first_sub_env(env)
    sizes = (get_env_attribute(candidate, "stack_size") for candidate in candidates)
    return next((size for size in sizes if isinstance(size, int)), 1)
