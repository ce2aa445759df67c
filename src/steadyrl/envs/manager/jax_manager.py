"""The manager of a JAX env. JAX is imported lazily, because workers never need it."""

from typing import ClassVar

from steadyrl.envs.batch import EnvBatch, allocate_rollout
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.goals import CallingConvention
from steadyrl.envs.host.sync_batch import RestartCounter, SyncEnvBatch
from steadyrl.envs.instance_pool import InstancePool
from steadyrl.envs.manager.base import EnvManager
from steadyrl.envs.space_inference import infer_spaces
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.spaces import MASK_KEY, Spaces


class JaxEnvManager(EnvManager):
    """Manages a JAX env. Its batches hold no resources to close."""

    goal_conventions: ClassVar = [CallingConvention.TRACED]

    def __init__(self, factory: EnvFactory, pool: InstancePool, watchdog: Watchdog) -> None:
        from steadyrl.envs.jax.env import JittedEnv

        super().__init__(factory, pool, watchdog)
        env = self.first_env
        spaces = infer_spaces(env, env.observation_space, env.action_space, None, factory)
        if spaces.rejects_mask and hasattr(env, "action_masks"):
            raise EnvError(
                f"A JAX env's action_masks() is never called. Return the mask as the key "
                f"{MASK_KEY!r} of a Dict observation, or add --ignore {MASK_KEY}."
            )
        self.properties = self._create_properties(spaces, jax_env=env)
        self.jitted_envs = InstancePool(JittedEnv(env).make)

    def _create_probe_batch(self, spaces: Spaces, steps: int) -> EnvBatch:
        arrays = allocate_rollout(spaces, steps, 1)
        return SyncEnvBatch(
            self.jitted_envs, spaces, arrays, self.watchdog, RestartCounter(0), range(1)
        )

    def open_eval_batch(self, num_envs: int, workers: int = 1) -> EnvBatch:
        from steadyrl.envs.jax.evaluation import JaxEvalBatch

        if self.eval_batch is None:
            env, spaces = self.properties.jax_env, self.properties.spaces
            self.eval_batch = JaxEvalBatch(env, self.jitted_envs, spaces, num_envs, self.watchdog)
        return self.eval_batch

    def _open_batch(self, steps: int, num_envs: int, workers: int) -> EnvBatch:
        spaces = self.properties.spaces
        arrays = allocate_rollout(spaces, steps, num_envs)
        return SyncEnvBatch(
            self.jitted_envs, spaces, arrays, self.watchdog, RestartCounter(0), range(num_envs)
        )
