"""Coverage of the 95% confidence intervals, including skewed returns and rare outcomes."""

import numpy as np
import pytest
import scipy.stats
from helpers import train_small
from simulators import CueEnv

from steadyrl import Evaluation
from steadyrl.runs import aggregate

# Each distribution's sampler and true mean.
DISTRIBUTIONS = {
    "normal": (lambda rng, size: rng.normal(200, 20, size), 200),
    "exponential": (lambda rng, size: rng.exponential(size=size), 1),
    "lognormal": (lambda rng, size: -rng.lognormal(size=size), -np.exp(0.5)),
    "1 or 0": (lambda rng, size: 1.0 * (rng.random(size) > 0.05), 0.95),
    "1 or -1": (lambda rng, size: np.where(rng.random(size) > 0.05, 1.0, -1.0), 0.9),
}


def create_evaluation(returns, infos=()):
    return Evaluation(tuple(returns), (1,) * len(returns), True, 0, 10, infos)


@pytest.mark.parametrize("episode_count", [10, 30, 100])  # the range of a final evaluation
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_interval_covers_the_true_mean(name, episode_count):
    sample, mean = DISTRIBUTIONS[name]
    rows = sample(np.random.default_rng(0), (600, episode_count))
    low, high = np.array([create_evaluation(row.tolist()).interval for row in rows]).T
    assert np.mean((low <= mean) & (mean <= high)) >= 0.92


def test_interval_of_normal_returns_is_close_to_student_t_interval():
    returns = np.random.default_rng(0).normal(size=100)
    student_width = 2 * scipy.stats.t.ppf(0.975, 99) * scipy.stats.sem(returns)
    assert (
        student_width <= np.ptp(create_evaluation(returns.tolist()).interval) < 1.3 * student_width
    )


@pytest.mark.parametrize(("wins", "count"), [(10, 10), (0, 10), (19, 20), (1, 3), (50, 10_000)])
def test_binary_outcomes_use_clopper_pearson_interval(wins, count):
    expected = scipy.stats.binomtest(wins, count).proportion_ci()
    returns = [1.0] * wins + [0.0] * (count - wins)
    result = create_evaluation(returns, tuple({"is_success": x} for x in returns))
    assert result.interval == pytest.approx(expected, abs=1e-4)
    assert result.success_interval == pytest.approx(expected, abs=1e-4)


def test_final_evaluation_continues_when_first_returns_are_equal():
    class RareLossEnv(CueEnv):
        length = 1

        def get_reward(self, action):
            return float(self.np_random.random() > 0.05)

    for seed in range(4):
        summary = train_small(RareLossEnv, 640, seed=seed, eval_episodes="auto").summary
        low, high = summary["eval_interval"]
        assert summary["eval_episodes"] == 100 and 0.8 < low < 0.95 < high


def test_interval_of_equal_returns_includes_random_baseline_outcomes():
    class CostlyMistakeEnv(CueEnv):
        length = 1

        def get_reward(self, action):
            return 0.0 if action == (self.x[0] > 0) else -10.0

        def sample_state(self):
            self.x = np.float32([self.np_random.choice([-1, 1]), 0])

    summary = train_small(CostlyMistakeEnv, 3200, eval_episodes=10, learning_rate=0.03).summary
    assert summary["eval_interval"] == pytest.approx([-10 * (1 - 0.025**0.1), 0], abs=1e-3)


@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
def test_interval_over_seeds_covers_the_true_mean(seed_count):
    rows = np.random.default_rng(0).normal(size=(600, seed_count))
    low, high = np.array([aggregate.compute_iqm_interval(row) for row in rows]).T
    assert np.mean((low <= 0) & (high >= 0)) >= 0.92
