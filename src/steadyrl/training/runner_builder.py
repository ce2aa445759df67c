"""Builds a job's runner and initial state. Jobs that differ only in data share compiled code."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from steadyrl.algorithms import ALGORITHM_CLASSES
from steadyrl.console import print_status
from steadyrl.engine import sharding
from steadyrl.engine.checkpoint import Checkpoint
from steadyrl.engine.host_runner import HostPrograms, HostRunner
from steadyrl.engine.jax_runner import JaxRunner
from steadyrl.engine.learner import Learner
from steadyrl.engine.runner import Runner
from steadyrl.engine.state import LearnerState
from steadyrl.envs.batch import EnvBatch
from steadyrl.envs.goals import GoalFunctions
from steadyrl.envs.host.subprocess_batch import WorkerStartError
from steadyrl.envs.jax.batched import AutoresetEnv
from steadyrl.envs.jax.classic_control import ClassicControlEnv
from steadyrl.envs.manager import EnvManager, EnvProperties
from steadyrl.errors import EnvError
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.serialization import read_policy
from steadyrl.runtime.compiler import configure_jax
from steadyrl.settings import AlgorithmSettings
from steadyrl.spaces import Spaces
from steadyrl.spaces.info import append_scalar_entries
from steadyrl.training.plan import Job, count_workers, create_mesh


def _build_programs(
    spaces: Spaces,
    architecture: Architecture,
    settings: AlgorithmSettings,
    mesh: sharding.DeviceMesh,
    env: Any,
    torso: Any,
    goals: GoalFunctions | None,
) -> tuple[Learner, Any]:
    learner = Learner(Network(spaces, architecture, torso), settings, mesh)
    if env is None:
        return learner, HostPrograms(learner)
    return learner, JaxRunner(learner, AutoresetEnv(env, learner.network.spaces), goals)


_get_cached_programs = lru_cache(maxsize=16)(_build_programs)


class RunnerBuilder:
    """Holds a job's learner and programs, which `start_runner` compiles."""

    def __init__(self, job: Job, properties: EnvProperties) -> None:
        configure_jax()
        run = job.config.run
        self.job, self.goals, spaces = job, None, properties.spaces
        if job.config.algorithm.uses_hindsight and properties.probe_goals:
            self.goals = properties.probe_goals().functions
            spaces = spaces.replace(info_layout=self.goals.info_layout if self.goals else None)
        algorithm_class = ALGORITHM_CLASSES[job.config.algorithm.name]
        if info_keys := algorithm_class.get_info_keys(job.config.algorithm):
            spaces = spaces.replace(
                info_layout=append_scalar_entries(spaces.info_layout, info_keys)
            )
        self.mesh = create_mesh(job.config, Network(spaces, job.architecture, job.torso))
        self.jax_env = properties.jax_env if run.backend == "compiled" else None
        is_host_env = self.jax_env is None
        self.has_invalid_steps = is_host_env and (properties.is_vector or run.env_restarts > 0)
        # A user's torso or JAX env may have been mutated since an earlier run, so it is retraced.
        is_cacheable = job.torso is None and (
            is_host_env or isinstance(self.jax_env, ClassicControlEnv)
        )
        self.hyperparams = Learner.pack_hyperparams(job.config)
        self.runner: Runner | None = None
        self._worker_advice = ""
        get_programs = _get_cached_programs if is_cacheable else _build_programs
        self.learner, self.programs = get_programs(
            spaces,
            job.architecture,
            job.config.algorithm.remove_hyperparams(),
            self.mesh,
            self.jax_env,
            job.torso,
            None if is_host_env else self.goals,
        )

    def bind_job(self, job: Job, runner: Runner) -> RunnerBuilder:
        """Return a builder that uses `runner` and these programs, for a job of the same shapes."""
        builder = copy.copy(self)
        builder.job, builder.runner = job, runner
        builder.hyperparams = Learner.pack_hyperparams(job.config)
        return builder

    def read_checkpoint(self, path: Path) -> Checkpoint:
        """Read a checkpoint and validate its shapes, without loading the `start_from` policy."""
        params = jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, np.float32),
            self.learner.network.shapes,
            is_leaf=lambda node: isinstance(node, tuple),
        )
        keys = jax.ShapeDtypeStruct((self.job.config.algorithm.num_envs, 2), np.uint32)
        state = self.learner.init.eval_shape(params, keys, self.hyperparams, self.has_invalid_steps)
        env_template = None if self.jax_env is None else self.programs.get_env_template(state)
        return Checkpoint(state, env_template, {}).read(path, self.learner)

    def start_runner(self, envs: EnvManager, checkpoint: Checkpoint | None) -> tuple[Runner, str]:
        """Return a runner that is ready to advance, and a description of its backend."""
        config, run = self.job.config, self.job.config.run
        envs.bind_spaces(self.learner.network.spaces)
        runner = self.runner or (
            self._create_host_runner(envs) if self.jax_env is None else copy.copy(self.programs)
        )
        state = checkpoint.state if checkpoint else self._create_initial_state()
        self.mesh.all_reduce_max(0)  # a barrier: no process writes until all have read
        env_state = checkpoint.envs if checkpoint else None
        runner.start(state.replace_hyperparams(self.hyperparams), env_state)
        batch_description = envs.train_batch.description if envs.train_batch else ""
        devices = run.device if run.devices == 1 else f"{run.devices} {run.device} devices"
        parts = [f"{run.backend} backend{batch_description}, {devices}"]
        if checkpoint:
            steps = int(state.replicated.update_count) * config.algorithm.batch_size
            parts.append(f"resumed at {steps:,} steps")
            if env_state is None:
                parts.append("episodes restart with new seeds")
        if self._worker_advice:
            parts.append(self._worker_advice)
        return runner, "; ".join(parts)

    def _create_host_runner(self, envs: EnvManager) -> Runner:
        config, rollout_length = self.job.config, self.job.config.algorithm.rollout
        num_envs = config.algorithm.num_envs // self.mesh.process_count
        envs.restarts.max_restarts = config.run.env_restarts

        def open_batch() -> EnvBatch:
            worker_count, self._worker_advice = count_workers(self.job, envs, num_envs)
            try:
                batch = envs.open_train_batch(rollout_length, num_envs, worker_count)
            except WorkerStartError:
                if config.run.workers or worker_count == 1:
                    raise
                print_status("No worker could open this env, so every env runs in this process.")
                batch = envs.open_train_batch(rollout_length, num_envs)
            if batch.size != num_envs:
                raise EnvError(
                    f"The env has {batch.size} sub-envs, but {num_envs} were expected. Set "
                    "num_envs to match."
                )
            if self.job.env_changes:
                batch.reset([0] * batch.size)  # the changes were originally applied after a reset
            for change in self.job.env_changes:
                envs.apply_change(change)
            return batch

        template, seed = envs.allocate_template(rollout_length, num_envs), config.run.seed
        return HostRunner(self.learner, self.programs, open_batch, template, seed, self.goals)

    def _create_initial_state(self) -> LearnerState:
        job, learner = self.job, self.learner
        run, settings = job.config.run, job.config.algorithm
        seed_sequence = np.random.SeedSequence(run.seed, spawn_key=(0,))
        keys = seed_sequence.generate_state(2 * settings.num_envs).reshape(-1, 2)
        pretrained = job.initial_parameters
        if pretrained is None and run.start_from:
            pretrained = read_policy(Path(run.start_from), job.torso)[1]
        params = pretrained.params if pretrained else learner.network.init(run.seed, settings)
        state: LearnerState = learner.init(params, keys, self.hyperparams, self.has_invalid_steps)
        if not pretrained:
            return state
        replicated = state.replicated._replace(observation_moments=pretrained.observation_moments)
        # The critic predicts normalized values, so it needs the statistics it was trained with.
        if replicated.reward_statistics and pretrained.reward_statistics:
            replicated = replicated.replace_reward_statistics(pretrained.reward_statistics)
        return state._replace(replicated=replicated)
