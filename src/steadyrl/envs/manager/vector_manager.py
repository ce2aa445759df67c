"""The manager of a vector env."""

from steadyrl.envs.batch import EnvBatch
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.host import autoreset
from steadyrl.envs.host.vector_batch import (
    VectorEnvBatch,
    allocate_for_vector_env,
    check_info,
    find_mask_method,
    get_row,
)
from steadyrl.envs.instance_pool import InstancePool
from steadyrl.envs.manager.base import EnvManager
from steadyrl.envs.manager.properties import get_stack_size
from steadyrl.envs.space_inference import infer_spaces
from steadyrl.envs.tap import EnvTap, VectorEnvTap
from steadyrl.envs.watchdog import Watchdog
from steadyrl.rollout import Rollout
from steadyrl.spaces import MASK_KEY, Spaces


class VectorEnvManager(EnvManager):
    """Manages a vector env, which steps its own sub-envs."""

    def __init__(self, factory: EnvFactory, pool: InstancePool, watchdog: Watchdog) -> None:
        super().__init__(factory, pool, watchdog)
        envs = self.first_env
        if autoreset.find_autoreset_mode(envs) is None:
            self._reject_env(autoreset.UNDECLARED_MODE_MESSAGE)
        with watchdog:
            observation, info = envs.reset(seed=0)
            check_info(info)
            method = find_mask_method(envs)
            masks = method() if method else info.get(MASK_KEY)
        mask = None if masks is None else get_row(masks, 0)
        spaces = infer_spaces(
            envs, envs.single_observation_space, envs.single_action_space, mask, factory
        )
        spaces = spaces.replace(
            origin=spaces.observations.estimate_origin(observation, (envs.num_envs,))
        )
        num_envs = None if factory.is_resizable else envs.num_envs
        self.properties = self._create_properties(
            spaces, num_envs=num_envs, is_vector=True, stack_size=get_stack_size(envs)
        )

    def allocate_template(self, steps: int, num_envs: int) -> Rollout:
        return allocate_for_vector_env(self.first_env, self.properties.spaces, steps, num_envs)

    def _create_probe_batch(self, spaces: Spaces, steps: int) -> EnvBatch:
        return VectorEnvBatch(self.first_env, spaces, steps, self.watchdog)

    def open_tapped_batch(self, eval_batch: EnvBatch) -> tuple[EnvBatch, EnvTap]:
        assert isinstance(eval_batch, VectorEnvBatch)
        tap = VectorEnvTap(eval_batch.envs)
        return VectorEnvBatch(tap, self.properties.spaces, 1, self.watchdog), tap

    def _open_batch(self, steps: int, num_envs: int, workers: int) -> EnvBatch:
        if self.factory.is_resizable:
            self.pool.instances.append(envs := self.factory.open(num_envs))
        else:
            envs = self.pool.acquire()
        return VectorEnvBatch(envs, self.properties.spaces, steps, self.watchdog)
