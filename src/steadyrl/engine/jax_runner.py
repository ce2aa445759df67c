"""The runner for JAX envs: many updates in one jitted loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.engine.learner import Learner, as_keys
from steadyrl.engine.runner import STATE_SPECS, EpisodeInfos, Runner
from steadyrl.engine.sharding import REPLICATED, shard_along
from steadyrl.engine.state import LearnerState, ReplicatedState, UpdateMetrics
from steadyrl.envs.batch import check_rollout
from steadyrl.envs.goals import GoalFunctions, relabel_proposal
from steadyrl.envs.jax.batched import BatchedJaxEnv
from steadyrl.envs.jax.env import is_rollout_valid
from steadyrl.numerics.statistics import zeros
from steadyrl.policy.network import reset_hidden_state
from steadyrl.rollout import PackedObservation, Rollout
from steadyrl.runtime.compiler import get_cpu_options, jit

MAX_STEPS_PER_CALL = 2**17  # capacity of one call's metric buffers, in env steps
Info = dict[str, Array]


class EnvCarry(NamedTuple):
    """The state of N envs between two steps."""

    state: Any
    observation: PackedObservation
    hidden_state: Array | None  # the actor's


class JaxRunner(Runner):
    def __init__(self, learner: Learner, env: BatchedJaxEnv, goals: GoalFunctions | None) -> None:
        self.goals = goals
        self.learner, self.env, self.spaces = learner, env, learner.network.spaces
        self.max_updates = max(MAX_STEPS_PER_CALL // learner.settings.batch_size, 1)
        mesh, env_sharding = learner.mesh, shard_along(0)
        self.reset_envs = mesh.compile(self._create_env_carry, (STATE_SPECS,), env_sharding)
        self._loop = mesh.compile(
            self.run_updates,
            (STATE_SPECS, env_sharding, REPLICATED),
            (STATE_SPECS, env_sharding, REPLICATED, shard_along(2)),
            compiler_options=get_cpu_options(learner.multiplications_per_step),
        )

    def get_env_template(self, state: LearnerState) -> Any:
        """Return the shapes and dtypes of the env state in `get_snapshot`."""
        return jit(self._create_env_carry).eval_shape(state)

    def start(self, state: LearnerState, envs: Any) -> None:
        mesh = self.learner.mesh
        if envs is None and state.replicated.update_count:
            state = jit(self.learner.truncate_episodes)(state)
        self.state = mesh.put_on_devices(state, STATE_SPECS)
        self.envs = (
            self.reset_envs(self.state)
            if envs is None
            else mesh.put_on_devices(envs, shard_along(0))
        )
        self._pending_metrics: tuple[UpdateMetrics, EpisodeInfos] | None = None
        jax.block_until_ready(self._loop(self.state, self.envs, 0))

    def _get_algorithm_state(self) -> Any:
        return self.state.per_env.algorithm

    def _replace_state(self, state: LearnerState, envs: Any) -> None:
        self.start(state, envs)

    def advance(self, update_count: int) -> None:
        state, envs, *results = self._loop(self.state, self.envs, update_count)
        fetched = self.learner.mesh.fetch(results)
        self._pending_metrics = self.validate_results(
            fetched, update_count, lambda: (self.state, self.envs)
        )
        self.state, self.envs = state, envs

    def validate_results(
        self,
        results: Any,
        update_count: int,
        get_start_snapshot: Callable[[], tuple[LearnerState, EnvCarry]],
    ) -> tuple[UpdateMetrics, EpisodeInfos]:
        """Return the metrics of one call, or raise if an update produced non-finite values.

        `get_start_snapshot` returns the state before the call, from which a failed update is
        replayed.
        """
        metrics, info = jax.tree.map(lambda x: x[:update_count], results)
        if not (is_finite := metrics.is_finite == 1).all():
            self._raise_update_error(*get_start_snapshot(), int(is_finite.argmin()))
        indices = np.flatnonzero(metrics.lengths) if info else np.zeros(0, int)
        values = np.array([x.ravel()[indices] for x in info.values()], float).reshape(
            len(info), len(indices)
        )
        return metrics, EpisodeInfos(
            indices, [*info], np.where(np.isfinite(values), values, np.nan).T
        )

    def pop_metrics(self) -> tuple[UpdateMetrics, EpisodeInfos] | None:
        pending_metrics, self._pending_metrics = self._pending_metrics, None
        return pending_metrics

    def get_replicated_state(self) -> ReplicatedState:
        replicated: ReplicatedState = self.learner.mesh.get_local_replica(self.state.replicated)
        return replicated

    def get_snapshot(self) -> tuple[LearnerState, Any]:
        state, envs = self.learner.mesh.fetch((self.state, self.envs))
        return state, envs

    def _raise_update_error(
        self, state: LearnerState, envs: EnvCarry, valid_update_count: int
    ) -> None:
        """Replay up to the failed update, and raise an error from its rollout if that is invalid.

        Otherwise, raise `DivergedError`.
        """
        state, envs, *_ = self._loop(state, envs, valid_update_count)
        mesh, env_sharding = self.learner.mesh, shard_along(0)
        collect = mesh.compile(
            self._collect, (STATE_SPECS, env_sharding), (env_sharding, shard_along(1))
        )
        rollout, update_count = mesh.fetch(
            (collect(state, envs)[1][0], state.replicated.update_count)
        )
        update_count = int(update_count)
        if np.isfinite(rollout.action[0]).all() or not update_count:
            check_rollout(self.spaces, rollout, update_count * self.learner.settings.rollout)
        raise self.create_diverged_error(update_count)

    # Traced code

    def _create_env_carry(self, state: LearnerState) -> EnvCarry:
        keys = state.per_env.key
        reset_keys = as_keys(~keys)  # a random stream that no update uses
        hidden_state = jax.tree.map(jnp.asarray, self.learner.network.init_hidden_state(len(keys)))
        return EnvCarry(*self.env.reset(reset_keys), hidden_state)

    def _collect(
        self, state: LearnerState, envs: EnvCarry
    ) -> tuple[EnvCarry, tuple[Rollout, Info]]:
        learner, network = self.learner, self.learner.network
        actor = learner.get_actor_params(state.replicated)
        randomness = learner.draw_randomness(state)
        resets = self.env.prepare_resets(randomness.reset_keys)

        def step_envs(
            envs: EnvCarry, inputs: tuple[Array, Array, Any]
        ) -> tuple[EnvCarry, tuple[Rollout, Info]]:
            noise, keys, step_resets = inputs
            action, hidden_state = network.act(actor, envs.observation, noise, envs.hidden_state)
            step = self.env.step(keys, envs.state, action, step_resets)
            outcome = (step.reward, step.terminated, step.truncated, step.final_observation)
            transition = Rollout(envs.observation, action, *outcome, info=step.info)
            if hidden_state is not None:
                hidden_state = reset_hidden_state(hidden_state, transition.done)
            envs = EnvCarry(step.state, step.observation, hidden_state)
            return envs, (transition, step.info_metrics)

        return lax.scan(step_envs, envs, (randomness.noise, randomness.step_keys, resets))

    def run_updates(
        self, state: LearnerState, envs: EnvCarry, update_count: Array
    ) -> tuple[LearnerState, EnvCarry, UpdateMetrics, Info]:
        learner = self.learner
        collect = jax.jit(self._collect)  # jitted, so that `eval_shape` reuses the trace

        def run_update(
            index: Array, carry: tuple[LearnerState, EnvCarry, Any]
        ) -> tuple[LearnerState, EnvCarry, Any]:
            state, envs, results = carry
            envs, (rollout, info) = collect(state, envs)
            if proposal := learner.sample_relabeling(state):
                rollout = rollout._replace(
                    hindsight=relabel_proposal(self.goals, proposal, rollout)
                )
            state, metrics = learner.learn(state, rollout)
            metrics = metrics._replace(
                is_finite=metrics.is_finite * is_rollout_valid(self.spaces, rollout)
            )
            return (
                state,
                envs,
                jax.tree.map(lambda x, row: x.at[index].set(row), results, (metrics, info)),
            )

        local_shape = (learner.settings.rollout, len(state.per_env.key))
        global_shape = (learner.settings.rollout, learner.settings.num_envs)
        shapes = UpdateMetrics((), (len(learner.metric_names),), global_shape, global_shape)
        metric_buffers = UpdateMetrics(*(zeros(self.max_updates, *shape) for shape in shapes))
        info = {
            name: zeros(self.max_updates, *local_shape)
            for name in collect.eval_shape(state, envs)[1][1]
        }
        state, envs, (metric_buffers, info) = lax.fori_loop(
            0, update_count, run_update, (state, envs, (metric_buffers, info))
        )
        return state, envs, metric_buffers.reduce_over_devices(learner.mesh), info
