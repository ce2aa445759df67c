"""The runner for host envs: policy inference at every step, and a jitted `learn` every T steps."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from steadyrl.engine.learner import Learner
from steadyrl.engine.runner import EpisodeInfos, Runner
from steadyrl.engine.sharding import REPLICATED, shard_along
from steadyrl.engine.state import LearnerState, PerEnvState, ReplicatedState, UpdateMetrics
from steadyrl.envs.batch import EnvBatch, index_observation
from steadyrl.envs.goals import GoalFunctions, create_invalid_relabeling, relabel_proposal
from steadyrl.policy.network import ActorParams
from steadyrl.rollout import PackedObservation, RelabeledGoals, Rollout
from steadyrl.runtime.compiler import get_cpu_options, jit
from steadyrl.runtime.jaxpr import InferenceFunction
from steadyrl.runtime.packed_tree import PackedTree


class PackedLearnerState(NamedTuple):
    """A `LearnerState` packed into few arrays, which reduces dispatch overhead."""

    replicated: PackedTree[ReplicatedState]
    per_env: PerEnvState

    @classmethod
    def from_state(cls, state: LearnerState) -> PackedLearnerState:
        return cls(PackedTree.pack(state.replicated), state.per_env)

    def unpack(self) -> LearnerState:
        return LearnerState(self.replicated.unpack(), self.per_env)


class RolloutInputs(NamedTuple):
    """The inputs for collecting the next rollout."""

    actor: PackedTree[ActorParams]
    noise: Array  # [T, N, noise width]
    relabeling: RelabeledGoals | None


PACKED_STATE_SPECS: Any = PackedLearnerState(REPLICATED, shard_along(0))  # type: ignore[arg-type]
ROLLOUT_INPUT_SPECS: Any = RolloutInputs(REPLICATED, shard_along(1), shard_along(1))  # type: ignore[arg-type]


class HostPrograms:
    """The jitted functions, separate from the envs so that runs can share them."""

    def __init__(self, learner: Learner) -> None:
        mesh, network = learner.mesh, learner.network

        def prepare_rollout(state: LearnerState) -> RolloutInputs:
            actor = PackedTree.pack(learner.get_actor_params(state.replicated))
            return RolloutInputs(
                actor, learner.draw_randomness(state).noise, learner.sample_relabeling(state)
            )

        def learn(
            packed_state: PackedLearnerState, rollout: Rollout
        ) -> tuple[PackedLearnerState, RolloutInputs, PackedTree[UpdateMetrics]]:
            state, metrics = learner.learn(packed_state.unpack(), rollout)
            return (
                PackedLearnerState.from_state(state),
                prepare_rollout(state),
                PackedTree.pack(metrics.reduce_over_devices(mesh)),
            )

        def act(actor: PackedTree[ActorParams], *arrays: Any) -> tuple[Array, Array | None]:
            *observation_arrays, noise, hidden_state = arrays
            return network.act(
                actor.unpack(), PackedObservation(*observation_arrays), noise, hidden_state
            )

        self.prepare_rollout = mesh.compile(
            lambda x: prepare_rollout(x.unpack()), (PACKED_STATE_SPECS,), ROLLOUT_INPUT_SPECS
        )
        self.learn = mesh.compile(
            learn,
            (PACKED_STATE_SPECS, shard_along(1)),
            (PACKED_STATE_SPECS, ROLLOUT_INPUT_SPECS, REPLICATED),
            compiler_options=get_cpu_options(learner.multiplications_per_step),
            donate_argnums=0,
        )
        options = get_cpu_options(network.size * learner.settings.num_envs, acts_once=True)
        self.act = InferenceFunction(act, options)
        self.truncate_episodes = jit(learner.truncate_episodes)


class HostRunner(Runner):
    envs: EnvBatch

    def __init__(
        self,
        learner: Learner,
        programs: HostPrograms,
        open_envs: Callable[[], EnvBatch],
        template: Rollout,
        seed: int,
        goals: GoalFunctions | None,
    ) -> None:
        """`template` has the shapes and dtypes of the batch that `open_envs` returns."""
        self.learner, self.programs, self.seed, self.goals = learner, programs, seed, goals
        self._open_envs, self._template = open_envs, template
        self._pending_metrics: list[UpdateMetrics] = []
        self._should_relabel = True  # until the env's goal functions fail their check
        self._episode_infos: dict[int, dict[str, float]] = {}
        self.max_updates = max(2**17 // learner.settings.batch_size, 1)

    def start(self, state: LearnerState, envs: Any) -> None:
        self.update_count = int(state.replicated.update_count)
        self._load_state(state)
        lowered = self._lower_learn()
        # XLA releases the GIL while compiling, so the envs are created concurrently, on the thread
        # that will step them.
        with ThreadPoolExecutor(1) as executor:
            compile_future = executor.submit(lowered.compile)
            self.envs = self._open_envs()
            self._reset_envs()
            example_inputs = (*self.envs.observations[0], self.noise[0], self.hidden_state)
            self._act = self.programs.act.bind(self.actor, *example_inputs)
            self._act(*example_inputs)  # triggers compilation, unless it runs as a NumPy program
            self._learn = compile_future.result()

    def _lower_learn(self) -> Any:
        observation = index_observation(self._template.observation, slice(-1))
        relabeled = None
        if self.relabeling is not None:
            relabeled = create_invalid_relabeling(self.goals, self.relabeling)
        template = self._template._replace(observation=observation, hindsight=relabeled)
        return self.programs.learn.lower(self.packed_state, self._shard_rollout(template))

    def _get_algorithm_state(self) -> Any:
        return self.packed_state.per_env.algorithm

    def _replace_state(self, state: LearnerState, envs: Any) -> None:
        self.packed_state = self.learner.mesh.put_on_devices(
            PackedLearnerState.from_state(state), PACKED_STATE_SPECS
        )
        self._learn = self._lower_learn().compile()

    def restart(self, state: LearnerState) -> None:
        self._load_state(state)
        self._reset_envs()

    def restart_episodes(self) -> None:
        self.restart(self.get_snapshot()[0])

    def _load_state(self, state: LearnerState) -> None:
        if self.update_count:
            state = self.programs.truncate_episodes(state)
        self.packed_state = self.learner.mesh.put_on_devices(
            PackedLearnerState.from_state(state), PACKED_STATE_SPECS
        )
        self._set_rollout_inputs(self.programs.prepare_rollout(self.packed_state))

    def _reset_envs(self) -> None:
        batch = self.envs
        self.hidden_state = self.learner.network.init_hidden_state(batch.size)
        seed_sequence = np.random.SeedSequence(self.seed, spawn_key=(1, self.update_count))
        seeds = (seed_sequence.generate_state(self.learner.settings.num_envs) // 2).tolist()
        batch.steps_before = self.update_count * batch.length
        batch.reset(seeds[self.learner.mesh.rank * batch.size :][: batch.size])

    def advance(self, update_count: int) -> None:
        for _ in range(update_count):
            self._run_update()

    def pop_metrics(self) -> tuple[UpdateMetrics, EpisodeInfos] | None:
        pending_metrics, episode_infos = self._pending_metrics, self._episode_infos
        self._pending_metrics, self._episode_infos = [], {}
        if not pending_metrics:
            return None
        rows = episode_infos.values()
        names = [*dict.fromkeys(itertools.chain(*rows))]
        values = np.array([[row.get(name, np.nan) for name in names] for row in rows])
        metrics = UpdateMetrics(*map(np.array, zip(*pending_metrics, strict=True)))
        return metrics, EpisodeInfos(
            np.array([*episode_infos], int), names, values.reshape(len(rows), len(names))
        )

    def _run_update(self) -> None:
        batch, mesh = self.envs, self.learner.mesh
        batch.collect(
            self.programs.act.rebind(self._act, self.actor), self.noise, self.hidden_state
        )
        rollout = batch.get_rollout()
        if self.relabeling:
            rollout = rollout._replace(hindsight=self._relabel(self.relabeling, rollout))
        self.packed_state, rollout_inputs, packed_metrics = self._learn(
            self.packed_state, self._shard_rollout(rollout)
        )
        # The fetch blocks until `learn` has finished reading the batch's buffers, which the next
        # rollout overwrites.
        metrics: UpdateMetrics = mesh.get_local_replica(packed_metrics).unpack()
        if metrics.is_finite != 1:
            raise self.create_diverged_error(self.update_count)
        self._set_rollout_inputs(rollout_inputs)
        num_envs, env_offset = self.learner.settings.num_envs, mesh.rank * batch.size
        for t, env_index, info_metrics in batch.episode_infos:
            time_index = len(self._pending_metrics) * batch.length + t
            self._episode_infos[time_index * num_envs + env_offset + env_index] = info_metrics
        batch.start_next_rollout(batch.length)
        self._pending_metrics.append(metrics)
        self.update_count += 1

    def _relabel(self, proposal: RelabeledGoals, rollout: Rollout) -> RelabeledGoals:
        if not self._should_relabel:
            return create_invalid_relabeling(self.goals, proposal)
        with self.envs.watchdog:
            relabeled = relabel_proposal(self.goals, proposal, rollout)
        self._should_relabel = bool(np.all(relabeled.valid))
        return relabeled

    def get_replicated_state(self) -> ReplicatedState:
        replicated: PackedTree[ReplicatedState] = self.learner.mesh.get_local_replica(
            self.packed_state.replicated
        )
        return replicated.unpack()

    def get_snapshot(self) -> tuple[LearnerState, Any]:
        return self.learner.mesh.fetch(self.packed_state).unpack(), None

    def _set_rollout_inputs(self, rollout_inputs: RolloutInputs) -> None:
        """Store one replica of the actor's parameters, and the inputs of this process's envs."""
        mesh = self.learner.mesh
        to_local: Any = _concatenate_local_shards if mesh.mesh else np.asarray
        self.actor = mesh.get_local_replica(rollout_inputs.actor)
        self.noise = to_local(rollout_inputs.noise)
        self.relabeling: RelabeledGoals | None = jax.tree.map(to_local, rollout_inputs.relabeling)

    def _shard_rollout(self, rollout: Rollout) -> Any:
        mesh = self.learner.mesh
        return mesh.put_on_devices(rollout, shard_along(1), local=True) if mesh.mesh else rollout


def _concatenate_local_shards(array: Array) -> Any:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[1].start)
    return np.concatenate([shard.data for shard in shards], 1)
