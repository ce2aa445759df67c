"""Evaluation during a run: the env, the episode count, the timeout and the baselines."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from steadyrl.envs.batch import EnvBatch
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.evaluation import Evaluation, count_eval_envs, evaluate_policy, evaluate_random_policy
from steadyrl.evaluation.controller import ControlledBatch, Controller
from steadyrl.policy.policy import Policy
from steadyrl.runs.controllers import load_controller
from steadyrl.settings import RunSettings
from steadyrl.spaces import Spaces
from steadyrl.training.plan import Job, estimate_best_worker_count, find_worker_blocker

# The final evaluation runs MAX_EPISODES, or as many as fit in MAX_STEP_FRACTION of the trained
# steps. Stopping as soon as the returns agree would miss rare failures.
MAX_EPISODES, MAX_STEP_FRACTION = 100, 0.2
# After `max_seconds`, the policy and the random baseline each get a grace period of
# max(GRACE_FRACTION * max_seconds, MIN_GRACE_SECONDS).
GRACE_FRACTION, MIN_GRACE_SECONDS = 0.05, 2.0


class Evaluator:
    """Evaluates policies on a job's evaluation env, which defaults to its training env.

    Args:
        deadline: The `time.perf_counter` value at which `max_seconds` expires.
    """

    def __init__(
        self, job: Job, envs: EnvManager, spaces: Spaces, deadline: float = math.inf
    ) -> None:
        self.job, self.config, self.train_envs, self.envs = job, job.config, envs, envs
        self.deadline = deadline
        # Set when an evaluation steps the training envs, which the loop must then reset.
        self.used_train_batch = False
        self._baseline: Controller | None = None
        self._baseline_results: dict[tuple[int, ...], Evaluation] = {}
        if envs.factory.eval_factory:
            self.envs = open_envs(envs.factory.eval_factory, watchdog=envs.watchdog)
            try:
                self.envs.bind_spaces(spaces)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self.envs is not self.train_envs:
            self.envs.close()

    @property
    def evaluates_only_at_end(self) -> bool:
        """Whether periodic evaluations are skipped, as they are for a user-owned vector env."""
        return (
            self.envs is self.train_envs
            and self.envs.factory.is_user_owned
            and self.envs.properties.is_vector
        )

    def evaluate(self, policy: Policy, run: RunSettings, deterministic: bool = True) -> Evaluation:
        return self._evaluate_episodes(policy, run, deterministic, math.inf, run.eval_episodes, 0)

    def _evaluate_episodes(
        self,
        policy: Policy,
        run: RunSettings,
        deterministic: bool,
        deadline: float,
        count: int,
        first_episode: int,
    ) -> Evaluation:
        batch, max_steps = self._open_batch(run), run.eval_max_steps
        result = evaluate_policy(
            batch, policy, count, run.seed, max_steps, deterministic, first_episode, deadline
        ).apply_cost_limits(self.config.algorithm.cost_limits)
        baseline = self.evaluate_baseline(run, count, first_episode, deadline)
        return result.pair_with(baseline) if baseline else result

    def evaluate_baseline(
        self, run: RunSettings, count: int, first_episode: int, deadline: float
    ) -> Evaluation | None:
        """Evaluate the job's baseline, if it has one, at most once on the same episodes."""
        if (source := self.job.sources.baseline) is None:
            return None
        self._baseline = self._baseline or load_controller(source, self.envs.properties.spaces)
        arguments = (count, run.seed, run.eval_max_steps, first_episode)
        if (result := self._baseline_results.get(arguments)) is None or result.timed_out:
            controlled = ControlledBatch(self.envs, self._open_batch(run), self._baseline)
            result = self._baseline_results[arguments] = controlled.evaluate(*arguments, deadline)
        return result

    def validate_settings(self) -> float | None:
        """Fail before training if a metric, a cost or the baseline would fail an evaluation.

        Returns:
            The baseline's mean return, or None without one.
        """
        run, cost_limits = self.config.run, self.config.algorithm.cost_limits
        if run.score_by != "return":
            self.random_baseline.require_metric(run.score_by)
        if cost_limits:
            self.random_baseline.apply_cost_limits(cost_limits)
        baseline = self.evaluate_baseline(run, run.eval_episodes, 0, self._get_deadline())
        return baseline.mean if baseline else None

    def open_demonstrator(self) -> ControlledBatch:
        """Open the controller of `demonstrations` in the training env."""
        envs = self.train_envs
        controller = load_controller(self.job.sources.demonstrations, envs.properties.spaces)
        return ControlledBatch(envs, self._open_batch(self.config.run, envs), controller)

    def evaluate_for_run(self, policy: Policy, trained_steps: int | None) -> Evaluation:
        """Run a scheduled evaluation, within the run's time limit.

        Args:
            trained_steps: The total step count for the final evaluation, otherwise None.
        """
        run = self.config.run
        self._open_batch(run)  # before the grace period starts
        deadline = self._get_deadline()
        evaluate_episodes = partial(self._evaluate_episodes, policy, run, True, deadline)
        result = evaluate_episodes(run.eval_episodes, 0)
        if trained_steps is None:
            return result
        steps = trained_steps + (run.demonstration_steps if run.demonstrations else 0)
        result = self._add_episodes(result, evaluate_episodes, steps, deadline)
        baseline = self.random_baseline
        return replace(result, other_returns=() if baseline.timed_out else baseline.returns)

    @cached_property
    def random_baseline(self) -> Evaluation:
        """The random policy's evaluation: one episode per env, or more if episodes are short."""
        run = self.config.run
        batch, deadline = self._open_batch(run), self._get_deadline()

        def evaluate_episodes(count: int, first_episode: int) -> Evaluation:
            return evaluate_random_policy(
                batch, count, run.seed, run.eval_max_steps, first_episode, deadline
            )

        result = evaluate_episodes(min(batch.size, run.eval_episodes), 0)
        return self._add_episodes(result, evaluate_episodes, min(run.steps // 10, 50_000), deadline)

    def _get_deadline(self) -> float:
        """Return the deadline of an evaluation that starts now.

        It includes a grace period, because a run that has timed out still needs a score.
        """
        grace_seconds = max(GRACE_FRACTION * self.config.run.max_seconds, MIN_GRACE_SECONDS)
        return max(self.deadline, time.perf_counter()) + grace_seconds

    def _add_episodes(
        self,
        result: Evaluation,
        evaluate_episodes: Callable[[int, int], Evaluation],
        steps: int,
        deadline: float,
    ) -> Evaluation:
        """Extend `result` to `MAX_STEP_FRACTION * steps` env steps, if `eval_episodes` is auto."""
        while "eval_episodes" in self.config.automatic and time.perf_counter() < deadline:
            count, used_steps = len(result.returns), sum(result.lengths)
            target_count = min(MAX_EPISODES, int(count * MAX_STEP_FRACTION * steps / used_steps))
            if target_count <= count:
                break
            additional = evaluate_episodes(min(target_count - count, count), count)
            if additional.timed_out or (result.baseline and not additional.baseline):
                break
            result = result.concatenate(additional)
        return result

    def _open_batch(self, run: RunSettings, envs: EnvManager | None = None) -> EnvBatch:
        envs, worker_count = envs or self.envs, 1
        num_envs = count_eval_envs(run.eval_episodes, self.config.algorithm.num_envs)
        if envs.eval_batch is None and self.job.can_start_workers and run.backend == "gymnasium":
            best_count = estimate_best_worker_count(
                envs.properties, num_envs, MAX_STEP_FRACTION * run.steps
            )
            if best_count > 1 and not find_worker_blocker(self.job, envs):
                worker_count = min(best_count, run.workers or best_count)
        batch = envs.open_eval_batch(num_envs, worker_count)
        self.used_train_batch |= batch is self.train_envs.train_batch
        return batch
