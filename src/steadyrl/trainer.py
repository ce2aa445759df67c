"""The public `Trainer`, which trains incrementally."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from steadyrl.envs.manager import EnvManager
from steadyrl.errors import SettingsError
from steadyrl.evaluation import Evaluation
from steadyrl.plots.learning_curve import save_curve
from steadyrl.policy.policy import Policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.runs.metrics import Metrics
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import AlgorithmSettings
from steadyrl.training.events import Callback, Reporter, attach_callbacks, to_callback_list
from steadyrl.training.jobs import open_new_job, open_resumed_job
from steadyrl.training.launch import create_loop
from steadyrl.training.loop import Loop, Observer
from steadyrl.training.plan import Job
from steadyrl.training.progress import ProgressDisplay
from steadyrl.training.runner_builder import RunnerBuilder


class _CurveWriter(Observer):
    def on_train_end(self, loop: Loop) -> None:
        if loop.job.path and loop.mesh.rank == 0:
            save_curve(StoredRun(loop.job.path))


class Trainer:
    """Trains one seed incrementally, so that your code can run between calls to `advance`.

    ```python
    with steadyrl.Trainer(MyEnv, steps=1_000_000) as trainer:
        while not trainer.finished:
            metrics = trainer.advance(20_000)
    ```

    The trained parameters equal those of `train`, however the steps are divided between calls.
    Leaving the `with` block, calling `close` or garbage collection closes the trainer, and saves
    a checkpoint if it has a run directory.

    Args:
        env: The env, in any form that `train` accepts. Optional if `config` names the env.
        algo: "a2c" (the default), "ppo", "dqn" or "sac", or an algorithm's settings, such as
            `PPO(learning_rate=1e-3)`.
        config: Path of a TOML file of settings. Keyword arguments override it.
        out: The run directory, which must be empty or not exist. If None, no run directory is
            written.
        callback: A function, or a list of functions, called with the `Metrics` of each logged
            row. Returning True stops training.
        torso: A factory for an Equinox module that replaces the hidden layers.
        progress: Whether to print progress to stderr.
        **settings: Any setting in docs/settings.md. `seeds` must be 1, and `tensorboard`
            requires `out`.

    Raises:
        SettingsError: A setting is unknown, invalid, or incompatible with the env.
        EnvError: The env cannot be created, or violates its API or its spaces.
        StorageError: `out` is not empty, or a file cannot be read or written.
    """

    def __init__(
        self,
        env: Any = None,
        *,
        algo: str | AlgorithmSettings | None = None,
        config: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        callback: Callback | Sequence[Callback] | None = None,
        torso: TorsoFactory | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if algo:
            settings = settings | {"algo": algo}
        job_context = open_new_job(env, config, out, torso, settings)
        self._open_loop(job_context, callback, progress, is_new_run=True)

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike[str],
        *,
        env: Any = None,
        callback: Callback | Sequence[Callback] | None = None,
        torso: TorsoFactory | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """Return a trainer that continues a single-seed run from its checkpoint.

        Earlier calls to `envs.call` and `envs.set` are replayed in order. That requires arguments
        that are Python literals, and the machine on which the calls were made. Otherwise a
        message lists the calls to repeat before `advance`.

        Args:
            run: A `Run`, or the path of a run directory.
            env: The env. Defaults to the recorded env, if that is trusted on this machine.
            callback: As for the constructor.
            torso: The torso factory that the run was trained with, if any.
            progress: Whether to print progress to stderr.
            **settings: The settings that `steadyrl.resume` accepts. `steps` is the new total.

        Raises:
            SettingsError: A setting cannot change on resume, or the run has several seeds.
            EnvError: The env cannot be created, or is not trusted.
            StorageError: The run directory is missing, corrupt, or locked by another process.
        """
        stored_run = run if isinstance(run, StoredRun) else StoredRun(run)
        job_context = open_resumed_job(stored_run, env, torso, settings, has_trainer=True)
        trainer = cls.__new__(cls)
        trainer._open_loop(job_context, callback, progress, is_new_run=False)
        return trainer

    def _open_loop(
        self,
        job_context: contextlib.AbstractContextManager[tuple[Job, EnvManager]],
        callback: Callback | Sequence[Callback] | None,
        progress: bool,
        is_new_run: bool,
    ) -> None:
        callbacks = to_callback_list(callback)
        with contextlib.ExitStack() as stack:
            job, envs = stack.enter_context(job_context)
            if (seeds := job.config.run.seeds) > 1:
                raise SettingsError(
                    f"A Trainer trains one seed, but seeds={seeds}. Use steadyrl.train or "
                    "steadyrl.resume for several seeds."
                )
            if job.config.run.tensorboard and job.path is None:
                raise SettingsError("tensorboard=True requires a run directory. Pass out.")
            display = stack.enter_context(ProgressDisplay.from_job(job, envs, progress))
            reporter = Reporter(attach_callbacks(display, callbacks, progress), bool(callbacks))
            builder = RunnerBuilder(replace(job, runs_user_code=True), envs.properties)
            self._loop = create_loop(builder, envs, reporter, _CurveWriter(), is_new_run=is_new_run)
            self._loop.add_cleanup(stack.pop_all())
        # The finalizer references the loop, so the garbage collector cannot finalize the loop's
        # members out of order.
        self._finalizer = weakref.finalize(self, self._loop.close)
        atexit.register(self._finalizer)  # runs before JAX's exit handler

    @property
    def envs(self) -> EnvManager:
        """Access to every training env, including those in workers and under wrappers.

        `envs.call(name, *args, **kwargs)` calls a method and `envs.get(name)` reads an attribute.
        Both return a list with one result per env. `envs.set(name, value)` sets an attribute.
        They require `backend="gymnasium"`, and do not affect separate evaluation envs.
        """
        return self._loop.envs

    @property
    def steps(self) -> int:
        """The number of env steps trained so far, summed over all envs."""
        return self._loop.steps

    @property
    def finished(self) -> bool:
        """Whether `steps` is reached, or `stop_at`, `max_seconds` or a callback ended the run."""
        return self._loop.is_finished

    @property
    def summary(self) -> dict[str, Any]:
        """The run's results, with the keys of summary.json. Empty until `finished`."""
        return self._loop.summary

    @property
    def policy(self) -> Policy:
        """A snapshot of the current policy, which further training does not modify."""
        return self._loop.policy

    def advance(self, steps: int | str | None = None) -> Metrics:
        """Train for `steps` more env steps.

        An exception from the env or a callback propagates, and leaves the trainer usable: the
        next call continues with new episodes.

        Args:
            steps: A count such as 20_000 or "20k". It is rounded up to whole rollouts, and
                limited to the run's remaining steps. If None, trains until the run finishes.

        Returns:
            The metrics averaged over this call, with its last scheduled evaluation, if any.

        Raises:
            SteadyError: The run has finished, or the trainer is closed or has failed.
            DivergedError: Training produced non-finite values.
            Interrupted: A signal stopped training.
        """
        return self._loop.advance(steps)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_steps: int | None = None,
    ) -> Evaluation:
        """Evaluate the current policy, without affecting the logs or the best saved policy.

        Args:
            episodes: The number of episodes. Defaults to the run's `eval_episodes`.
            seed: Determines the seed of each episode. Defaults to the run's `seed`.
            deterministic: Whether to take greedy actions. If False, actions are sampled.
            max_steps: The length at which an episode is truncated. Defaults to the run's
                `eval_max_steps`.

        Returns:
            The return, length and final `info` of each episode, with summary statistics.
        """
        return self._loop.evaluate(
            episodes, seed=seed, deterministic=deterministic, max_steps=max_steps
        )

    def log(self, /, **columns: float) -> None:
        """Add custom columns to the metrics row that ends at this step, or else to the next row.

        Args:
            **columns: A number for each column name.

        Raises:
            SettingsError: A name is reserved or invalid, or a value is not a number.
        """
        self._loop.log(**columns)

    def close(self) -> None:
        """Save an unfinished run, unlock its directory and close its envs. This is idempotent."""
        atexit.unregister(self._finalizer)
        self._finalizer()

    def __enter__(self) -> Self:
        self._loop.__enter__()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._loop.__exit__(error_type, error, traceback)
        finally:
            self.close()
