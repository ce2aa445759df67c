"""The input of `eval`, `record` and `export`: a policy, and its run if it belongs to one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from steadyrl.envs.factory import EnvFactory
from steadyrl.errors import EnvError, SettingsError, StorageError
from steadyrl.policy.policy import Policy, load
from steadyrl.policy.torso import TorsoFactory
from steadyrl.runs import directory, trust
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import RunSettings


class PolicySource(NamedTuple):
    policy: Policy
    run: StoredRun | None

    @classmethod
    def from_argument(
        cls,
        argument: str | os.PathLike[str] | Policy,
        torso: TorsoFactory | None = None,
        best: bool = False,
    ) -> PolicySource:
        """Load from a `Policy`, a policy file, a `Run` or a run directory."""
        if isinstance(argument, Policy):
            return cls(argument, None)
        if not isinstance(argument, str | os.PathLike):
            raise SettingsError(
                f"Expected a Policy, a Run, or the path of a run or a policy file, not "
                f"{argument!r:.80}. To get a Policy, call steadyrl.load(path)."
            )
        path = Path(argument)
        if not (path.exists() or path.suffix):
            directory.check_is_run(path)  # always raises here
        run_directory = path if path.is_dir() else path.parent
        if run_directory.name == directory.POLICIES and run_directory != path:
            run_directory = run_directory.parent
        run = StoredRun(run_directory) if (run_directory / directory.CONFIG).exists() else None
        if run and path == run_directory and (settings := run.config.run).seeds > 1:
            example = directory.get_seed_directory(run_directory, settings.seed)
            raise StorageError(
                f"{run_directory} holds {settings.seeds} seeds. Choose one, such as {example}."
            )
        file = run_directory / directory.BEST if best else path
        return cls(load(file, torso=torso or getattr(argument, "torso", None)), run)

    def create_env_factory(
        self, env: Any = None, kwargs: dict[str, Any] | None = None, wrappers: Any = None
    ) -> EnvFactory:
        """Return the factory of the run's evaluation env, or of `env` if that is passed.

        Args:
            kwargs: Env arguments, which are merged over the recorded ones.
            wrappers: Replaces the recorded wrappers.
        """
        if self.run is None and env is None:
            trained_on = f" It was trained on {self.policy.env!r}." if self.policy.env else ""
            raise EnvError(
                f"This policy is not in a run directory.{trained_on} Specify its env with --env, "
                "or env=... in Python."
            )
        if self.run is None:
            run, file = RunSettings(), Path()
            factory = trust.create_trusted_factory(env, kwargs or {})
        else:
            run, file = self.run.config.run, self.run.path / directory.CONFIG
            # If the run has a separate `eval_env`, passing the training env's name selects the
            # training env's recorded arguments.
            is_training_env = run.eval_env and trust.is_same_env_name(run.env, env)
            recorded = run if is_training_env else run.to_eval_settings()
            factory = trust.create_recorded_factory(recorded, file, env, kwargs)
        factory = trust.apply_wrappers(factory, run, file, wrappers)
        architecture = self.policy.network.architecture
        return replace(factory, ignored=architecture.ignored, strict=architecture.strict_env)
