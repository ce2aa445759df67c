"""One update, for any algorithm and either runner: statistics, the algorithm's step, and metrics.

The seed, the total steps and most numeric settings are traced, so changing them does not recompile.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.algorithms import ALGORITHM_CLASSES, hindsight
from steadyrl.algorithms.base import Algorithm, UpdateContext, compute_decay
from steadyrl.algorithms.horizon import Horizon, HorizonState
from steadyrl.algorithms.reward_stage import RewardBatch, StageState
from steadyrl.engine.sharding import DeviceMesh
from steadyrl.engine.state import (
    LearnerState,
    PerEnvState,
    ReplicatedState,
    UpdateMetrics,
    UpdateRandomness,
)
from steadyrl.numerics.reward_normalization import RewardStatistics, RewardTransform
from steadyrl.numerics.statistics import RunningMoments, compute_masked_mean, zeros
from steadyrl.policy.encoding import Normalizer
from steadyrl.policy.heads import Params
from steadyrl.policy.network import ActorParams, Network
from steadyrl.policy.serialization import Parameters
from steadyrl.rollout import AnyArray, MetricDict, PackedObservation, RelabeledGoals, Rollout
from steadyrl.runtime.compiler import jit
from steadyrl.settings import AlgorithmSettings, Config


def disable_x64[F: Callable[..., Any]](function: F) -> F:
    """Run `function` in 32-bit mode, even if the user has enabled `jax_enable_x64`."""

    def call_in_32_bit_mode(*arguments: Any) -> Any:
        with jax.enable_x64(False):
            return function(*arguments)

    return cast(F, call_in_32_bit_mode)


class Learner:
    def __init__(self, network: Network, settings: AlgorithmSettings, mesh: DeviceMesh) -> None:
        """`settings` has placeholders for its traced values, so that runs can share a learner."""
        self.network, self.settings, self.mesh = network, settings, mesh
        # For the methods that read no traced setting.
        self.untraced = ALGORITHM_CLASSES[settings.name](network, settings, mesh.all_reduce_mean)
        stages = self.untraced.list_reward_stages(mesh)
        self._global_stage_names = [stage.name for stage in stages if stage.uses_global_state]
        self.metric_names = (
            "rewarded",
            "late_reward",
            *(name for stage in stages for name in stage.metric_names),
            *self.untraced.metric_names,
        )
        self.multiplications_per_step = (
            network.size * settings.gradient_batch_size // len(mesh.devices)
        )
        self.init = jit(self._create_state, static_argnums=3)
        self.count_storable_updates = jit(self.untraced.count_storable_updates)

    @staticmethod
    def pack_hyperparams(config: Config) -> AnyArray:
        """Pack the total updates and traced settings, since each argument adds dispatch time."""
        return np.array(
            [max(config.total_updates, 1), *config.algorithm.get_hyperparams().values()], np.float32
        )

    def create_algorithm(self, hyperparams: Array) -> Algorithm[Any]:
        values_by_name = dict(zip(self.settings.get_hyperparams(), hyperparams[1:], strict=True))
        settings = self.settings.replace_hyperparams(values_by_name)
        return ALGORITHM_CLASSES[settings.name](self.network, settings, self.mesh.all_reduce_mean)

    @disable_x64
    def _create_state(
        self, params: Params, keys: Array, hyperparams: Array, has_invalid_steps: bool
    ) -> LearnerState:
        settings, observation_layout = self.settings, self.network.spaces.observations
        batch_shape = (settings.rollout, num_envs := settings.num_envs)
        observation, flags = (
            observation_layout.allocate(*batch_shape, zeros=jnp.zeros),
            jnp.zeros(batch_shape, bool),
        )
        action = zeros(*batch_shape, self.network.spaces.actions.width)
        valid = flags if has_invalid_steps else None
        info_layout = self.network.spaces.info_layout
        info = None if info_layout is None else zeros(*batch_shape, info_layout.width)
        template = Rollout(
            observation, action, zeros(*batch_shape), flags, flags, observation, valid, info=info
        )
        algorithm = self.create_algorithm(hyperparams)
        params, algorithm_state, per_env = algorithm.init(params, self._unpack_extras(template))
        moments = None
        if self.network.normalized:
            moments = RunningMoments.create(self.network.encoder.size)
        state = LearnerState(
            ReplicatedState(params, algorithm_state, moments, {}, jnp.zeros((), jnp.int32)),
            PerEnvState(keys, per_env, {}),
        )
        stages = algorithm.list_reward_stages(self.mesh)
        return state.replace_stage_states({stage.name: stage.init(num_envs) for stage in stages})

    def get_actor_params(self, replicated: ReplicatedState) -> ActorParams:
        """Return the inference parameters. All normalized features are 0 in the first rollout."""
        moments = replicated.observation_moments
        normalizer = None if moments is None else self.network.encoder.create_normalizer(moments)
        return ActorParams.from_layers(replicated.params["actor"], normalizer)

    def fetch_parameters(self, replicated: ReplicatedState, gamma: float) -> Parameters:
        """Copy the policy's parameters and statistics to the host."""
        parts = (replicated.params, replicated.observation_moments, replicated.reward_statistics)
        params, observation_moments, reward_statistics = jax.tree.map(np.array, parts)
        horizon = jax.tree.map(np.array, replicated.stages.get(Horizon.name))
        return Parameters(
            params,
            observation_moments,
            reward_statistics,
            *jax.device_get(_get_value_transform(reward_statistics, horizon, gamma)),
        )

    @disable_x64
    def draw_randomness(self, state: LearnerState) -> UpdateRandomness:
        """Draw from each env's own key, so that results do not depend on the sharding."""
        algorithm = self.create_algorithm(state.replicated.hyperparams)
        rollout_length, uniform_count = self.settings.rollout, algorithm.uniform_count

        def draw_bits(key: Array) -> Array:
            # On CPU, threefry4x32 compiles to one kernel, whereas the default PRNG is a slow loop.
            key_data = jnp.append(key, jnp.full(2, state.replicated.update_count, jnp.uint32))
            wide_key = jax.random.wrap_key_data(key_data, impl="threefry4x32")
            return jax.random.bits(wide_key, (rollout_length, uniform_count + 6))

        # The barrier stops XLA from recomputing the bits in every kernel that reads them.
        bits = lax.optimization_barrier(jax.vmap(draw_bits, out_axes=1)(state.per_env.key))
        uniform = ((bits[..., :uniform_count] >> 9) + 0.5) / 2**23
        noise = algorithm.explore(
            uniform,
            _get_progress_remaining(state.replicated),
            self.mesh.get_env_indices(bits.shape[1]),
        )
        reset_keys, step_keys, update_keys = (
            as_keys(x) for x in jnp.split(bits[..., uniform_count:], 3, -1)
        )
        return UpdateRandomness(noise, reset_keys, step_keys, update_keys[0, 0])

    @disable_x64
    def sample_relabeling(self, state: LearnerState) -> RelabeledGoals | None:
        replicated = state.replicated
        key = jax.random.fold_in(self.draw_randomness(state).update_key, 2)
        algorithm = self.create_algorithm(replicated.hyperparams)
        return algorithm.sample_relabeling(state.train_state, replicated.update_count, key)

    @disable_x64
    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, UpdateMetrics]:
        """Run one update: gather, observation statistics, reward stages, algorithm, metrics."""
        replicated, rollout = state.replicated, self._unpack_extras(rollout)
        algorithm = self.create_algorithm(replicated.hyperparams)
        batch_moments = self._summarize_observations(replicated.observation_moments, rollout)
        state, global_rollout, batch_moments = self._gather_across_devices(
            state, rollout, batch_moments
        )
        settings, remaining = algorithm.settings, _get_progress_remaining(replicated)
        moments, normalizer = self._update_observation_moments(replicated, batch_moments)
        actor = ActorParams(replicated.params["actor"], normalizer)
        batch = RewardBatch(
            rollout, global_rollout, global_rollout.reward, remaining, settings.gamma, actor
        )
        state, batch, stage_metrics = self._run_reward_stages(algorithm, state, batch)
        context = UpdateContext(
            update_count=replicated.update_count,
            progress_remaining=remaining,
            decay=compute_decay(settings, remaining),
            gamma=batch.gamma,
            normalizer=normalizer,
            reward_transform=_get_reward_transform(batch.statistics),
            key=self.draw_randomness(state).update_key,
            bonus=batch.bonus,
            has_outlier_penalty=batch.statistics.penalty.is_outlier if batch.statistics else False,
            time_limit_cut=batch.time_limit_cut,
            advantage_mix=batch.advantage_mix,
            reference=batch.reference,
        )
        train_state, metrics = algorithm.update(state.train_state, batch.rollout, context)
        state = state.replace_train_state(train_state)
        replicated = state.replicated._replace(
            observation_moments=moments, update_count=replicated.update_count + 1
        )
        packed = self._pack_metrics(algorithm, train_state.params, batch, metrics | stage_metrics)
        return state._replace(replicated=replicated), packed

    def _unpack_extras(self, rollout: Rollout) -> Rollout:
        """Name the last columns of `rollout.info`. An invalid step has no `info`, and gets 0."""
        keys = self.untraced.get_info_keys(self.settings)
        if not keys:
            return rollout
        columns = jnp.unstack(rollout.info[..., -len(keys) :], axis=-1)
        valid = True if rollout.valid is None else rollout.valid
        extras = {key: jnp.where(valid, x, 0.0) for key, x in zip(keys, columns, strict=True)}
        return rollout._replace(extras=extras)

    def _gather_across_devices(
        self, state: LearnerState, rollout: Rollout, batch_moments: list[RunningMoments]
    ) -> tuple[LearnerState, Rollout, list[RunningMoments]]:
        """All-gather in one collective, so that each device can compute the global statistics."""
        if self.mesh.mesh is None:
            return state, rollout, batch_moments
        relabeled = rollout.hindsight
        if relabeled is not None:
            relabeled = relabeled._replace(achieved=None, goal=None, info=None)
        no_observation = PackedObservation(None, None, None)
        outcomes = rollout._replace(
            observation=no_observation,
            action=None,
            next_observation=no_observation,
            hindsight=relabeled,
            info=None,
        )
        stages = {name: state.per_env.stages[name] for name in self._global_stage_names}
        outcomes, stages, batch_moments = self.mesh.all_gather((outcomes, stages, batch_moments))
        stages = state.per_env.stages | jax.tree.map(jnp.concatenate, stages)
        return (
            state._replace(per_env=state.per_env._replace(stages=stages)),
            jax.tree.map(partial(jnp.concatenate, axis=1), outcomes),
            [x.reduce_stacked() for x in batch_moments],
        )

    def _run_reward_stages(
        self, algorithm: Algorithm[Any], state: LearnerState, batch: RewardBatch
    ) -> tuple[LearnerState, RewardBatch, MetricDict]:
        states = {}
        metrics: MetricDict = {}
        for stage in algorithm.list_reward_stages(self.mesh):
            previous = StageState(*(part.stages[stage.name] for part in state))
            (replicated, per_env), batch, stage_metrics = stage.update(previous, batch)
            if stage.uses_global_state:
                per_env = self.mesh.get_local_shard(per_env, 0)
            states[stage.name] = StageState(replicated, per_env)
            metrics |= stage_metrics
        return state.replace_stage_states(states), batch, metrics

    def _pack_metrics(
        self, algorithm: Algorithm[Any], params: Params, batch: RewardBatch, metrics: MetricDict
    ) -> UpdateMetrics:
        assert batch.episodes
        episodes, rollout = batch.episodes, batch.global_rollout
        is_past_horizon = episodes.length * (1 - algorithm.settings.gamma) > 1
        metrics = metrics | {
            "late_reward": batch.raw_reward.mean(where=is_past_horizon),
            "rewarded": compute_masked_mean(batch.raw_reward != 0, rollout.valid),
        }
        if mismatched := metrics.keys() ^ self.metric_names:
            raise TypeError(
                f"The metrics that {type(algorithm).__name__}.update returns and its metric_names "
                f"differ in {mismatched}. Return exactly the metrics in metric_names."
            )
        # Every gradient passes through the heads, so they become non-finite first.
        head_sum = sum(layers["head"].sum() for layers in params.values())
        is_finite = jnp.isfinite(head_sum + metrics.get("value_loss", 0)).astype(jnp.float32)
        values = jnp.stack([jnp.asarray(metrics[name], jnp.float32) for name in self.metric_names])
        lengths = jnp.where(rollout.episode_completed, episodes.length, 0.0)
        return UpdateMetrics(is_finite, values, episodes.total, lengths)

    def _summarize_observations(
        self, previous_moments: RunningMoments | None, rollout: Rollout
    ) -> list[RunningMoments]:
        """Return the moments of this device's observations in `rollout`."""
        if previous_moments is None:
            return []
        batches = [jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), rollout.observation)]
        if rollout.hindsight and (goals := self.network.spaces.goals):
            # HER also presents each achieved goal as a desired goal.
            batches += [
                hindsight.replace_desired_goal(x, goals.desired, goals.achieved.read(x))
                for x in batches
            ]
        valid = None if rollout.valid is None else rollout.valid.ravel()
        return [self.network.encoder.summarize(previous_moments, rows, valid) for rows in batches]

    def _update_observation_moments(
        self, replicated: ReplicatedState, batch_moments: list[RunningMoments]
    ) -> tuple[RunningMoments | None, Normalizer | None]:
        """Return the updated observation moments, and the normalizer for this update."""
        previous_moments, encoder = replicated.observation_moments, self.network.encoder
        if previous_moments is None:
            return None, None
        previous_moments = lax.cond(
            replicated.update_count == 0,
            encoder.adapt_pretrained_moments,
            lambda moments, _: moments,
            previous_moments,
            batch_moments[0],
        )
        moments = reduce(RunningMoments.combine, batch_moments, previous_moments)
        # An update uses the statistics that its rollout was collected with. The first update has
        # none, and uses those of its own rollout.
        rollout_moments = jax.tree.map(
            partial(jnp.where, previous_moments.count > 0), previous_moments, moments
        )
        return moments, encoder.create_normalizer(rollout_moments)

    def truncate_episodes(self, state: LearnerState) -> LearnerState:
        """Truncate the episodes in progress, for envs whose state cannot be restored."""
        algorithm = self.create_algorithm(state.replicated.hyperparams)
        train_state = algorithm.truncate_episodes(state.train_state, state.replicated.update_count)
        stages = jax.tree.map(jnp.zeros_like, state.per_env.stages)
        state = state._replace(per_env=state.per_env._replace(stages=stages))
        return state.replace_train_state(train_state)


def as_keys(bits: Array) -> Array:
    """Wrap [..., 2] uint32 data as threefry2x32 keys, which every JAX sampler accepts."""
    keys: Array = jax.random.wrap_key_data(bits, impl="threefry2x32")
    return keys


def _get_progress_remaining(replicated: ReplicatedState) -> Array:
    return jnp.maximum(1 - replicated.update_count / replicated.hyperparams[0], 0.0)


def _get_reward_transform(statistics: RewardStatistics | None) -> RewardTransform:
    return statistics.transform if statistics else RewardTransform.create_identity()


@jit
def _get_value_transform(
    reward_statistics: RewardStatistics | None, horizon: HorizonState | None, gamma: float
) -> tuple[Array, Array]:
    """Return the scale and shift that convert an initial state's value to the env's units."""
    transform = _get_reward_transform(reward_statistics)
    if horizon is None:
        return transform.get_value_transform(gamma)
    scale, shift = transform.get_value_transform(horizon.gamma)
    return scale, shift * (1 - horizon.gamma**horizon.time_limit)
