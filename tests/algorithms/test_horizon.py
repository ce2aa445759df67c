from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL_SETTINGS, train
from toy_envs import ToyEnv

import steadyrl
from steadyrl import A2C
from steadyrl.algorithms import horizon
from steadyrl.algorithms.reward_scaling import NormalizationOptions, RewardNormalization
from steadyrl.algorithms.reward_stage import RewardBatch
from steadyrl.engine.sharding import DeviceMesh
from steadyrl.rollout import Rollout
from steadyrl.settings import TaskShape, merge_settings

STAGES = (
    horizon.Horizon(A2C(), DeviceMesh((None,))),
    RewardNormalization(A2C(), NormalizationOptions(centering_rate=0.5)),
)
ROLLOUT_LENGTH = 4


@jax.jit
def run_stages(states, rollout, progress_remaining):
    batch = RewardBatch(rollout, rollout, rollout.reward, progress_remaining, A2C.gamma)
    new_states = []
    for stage, state in zip(STAGES, states, strict=True):
        state, batch, _ = stage.update(state, batch)
        new_states.append(state)
    return new_states, batch


def process_episodes(episodes, rewards=None, progress_remaining=(1.0,)):
    """Pass one env's (length, ending) episodes through the stages. Returns the last results."""
    endings = np.concatenate([[""] * (length - 1) + [ending] for length, ending in episodes])
    rewards = np.arange(len(endings)) % 2 if rewards is None else rewards
    states = [stage.init(1) for stage in STAGES]
    chunks = (np.reshape(x, (-1, ROLLOUT_LENGTH, 1)) for x in (endings, np.float32(rewards)))
    for index, (ending, reward) in enumerate(zip(*chunks, strict=True)):
        flags = (np.isin(ending, [name, "both"]) for name in ("terminated", "truncated"))
        rollout = Rollout(None, None, reward, *flags, None)
        remaining = progress_remaining[min(index, len(progress_remaining) - 1)]
        states, batch = run_stages(states, rollout, remaining)
    return states[0].replicated, batch


@pytest.mark.parametrize(
    ("step_reward", "final_reward", "progress_remaining", "is_centered"),
    [
        (-1, -10, 1, True),
        (-1, -10, 0.2, False),
        (-1, -1, 1, False),
        (-1, 0, 1, False),
        (1, -10, 1, False),
    ],
)
def test_costs_stay_centered_in_the_warm_up_while_every_termination_is_a_failure(
    step_reward, final_reward, progress_remaining, is_centered
):
    rewards = [step_reward] * 7 + [final_reward]
    _, batch = process_episodes(
        [(5, "truncated"), (3, "terminated")], rewards, [progress_remaining]
    )
    assert (batch.statistics.has_terminated == 0) == is_centered


def test_episode_step_counts_match_a_loop():
    rng = np.random.default_rng(0)
    done, length = rng.random((12, 50)) < 0.3, rng.integers(0, 9, 50).astype("f")
    counts = horizon.count_episode_steps(done, length)
    for t in range(12):
        np.testing.assert_array_equal(counts[t], length + 1)
        length = np.where(done[t], 0, length + 1)


@pytest.mark.parametrize(
    ("episodes", "time_limit", "is_centered"),
    [
        ([(6, "terminated")] * 4, 6, True),
        ([(6, "both")] * 4, 6, True),
        ([(6, "terminated")] * 2, np.inf, True),
        ([(6, "truncated")] * 4, np.inf, True),
        ([(4, "terminated")] + [(6, "terminated")] * 4, 6, False),
        ([(6, "terminated")] * 4 + [(8, "terminated")], np.inf, False),
        ([(6, "terminated")] * 5 + [(6, "truncated")], np.inf, True),
    ],
)
def test_time_limit_is_detected_and_only_early_termination_ends_centering(
    episodes, time_limit, is_centered
):
    state, batch = process_episodes(episodes)
    assert state.time_limit == time_limit
    assert batch.time_limit_cut.after_step[-1, 0] == (time_limit < np.inf)
    assert (batch.statistics.has_terminated == 0) == is_centered


def test_reward_offset_follows_mean_reward():
    rewards = np.concatenate([[-103, -102, -101, -100], np.tile([4, 6], 38)])
    offset = process_episodes([(80, "truncated")], rewards)[1].statistics.offset
    # A quarter of the first rollout had its maximum reward, so the offset moves 3/4 of the way.
    assert offset.max_reward + offset.residual == pytest.approx(-100 + 0.75 * 105, abs=0.01)


@pytest.mark.parametrize("gamma", [0.5, 0.9, 0.995, 1.0])
def test_cut_fraction_is_linear_in_value_of_constant_reward(gamma):
    values = np.array([sum(gamma**k for k in range(30 - t)) for t in range(31)])
    cut = horizon.compute_cut_fraction(jnp.arange(31.0), jnp.float32(30), jnp.float32(gamma))
    np.testing.assert_allclose(values[0] * (1 - cut), values, atol=1e-4)


@pytest.mark.parametrize(
    ("gamma", "length", "progress", "expected"),
    [
        (0.995, 150, 0, 0.98),
        (0.995, 150, 0.5, 0.98),
        (0.995, 150, 0.75, 0.99),
        (0.995, 150, 1.2, 0.995),
        (1, 150, 1, 1),
        (0.995, 3, 0, 0.875),
        (0.995, 3000, 0, 0.995),
        (0.5, 150, 0.75, 0.5),
    ],
)
def test_scheduled_gamma_matches_expected_values(gamma, length, progress, expected):
    scheduled = horizon.schedule_gamma(*map(jnp.float32, (gamma, length, progress)))
    assert scheduled == pytest.approx(expected)


def test_early_termination_ends_the_short_horizon():
    _, batch = process_episodes([(5, "truncated"), (3, "terminated")])
    assert batch.gamma == np.float32(A2C.gamma)


def test_extending_a_run_does_not_lower_gamma():
    assert process_episodes([(8, "truncated")])[1].gamma == 0.875
    _, batch = process_episodes([(8, "truncated")], progress_remaining=(0.0, 0.9))
    assert batch.gamma == np.float32(A2C.gamma)


def test_fine_tuning_starts_at_final_gamma():
    config = merge_settings().resolve(TaskShape(4, 0, 0), hidden=(64, 64))
    assert config.algorithm.horizon_warm_up == 0


class CostEnv(ToyEnv):
    """Ten steps that each cost 4 or 6 at random, whatever the action."""

    length, observes_time = 10, False

    def get_observation(self):
        return np.array([self.t * self.observes_time], np.float32)

    def get_reward(self, action):
        return self.np_random.choice([-4.0, -6.0])


@pytest.mark.learning
def test_predicted_value_is_in_env_units_under_a_time_limit():
    values = np.array([-5 * sum(0.9**k for k in range(10 - t)) for t in range(10)])
    observed, hidden = (
        train(partial(CostEnv, observes_time=x), 60_000, gamma=0.9).policy for x in (True, False)
    )
    np.testing.assert_allclose(observed.predict(np.arange(10.0)[:, None]).value, values, atol=1)
    assert hidden.predict([0.0]).value == pytest.approx(values.mean(), abs=1)


def test_time_aware_critic_fits_values_that_depend_on_unobserved_time():
    """Without the time, the errors would have the values' standard deviation, which is 1.7."""
    env = partial(CostEnv, get_reward=lambda action: 1.0)
    settings = {"curiosity": 0, "normalize_rewards": False, "critic_learning_rate": 0.05}
    run = train(env, 12_800, gamma=0.9, **SMALL_SETTINGS | settings)
    assert run.metrics()["advantage_scale"][-1] < 0.1


class InvestmentEnv(ToyEnv):
    """Action 1 costs 1 at once, and pays 2.5 times the observed yield at the episode's end."""

    observation_space, action_space, length = Box(0, 200, (3,)), Discrete(2), 50

    def get_observation(self):
        self.capital = 0.0 if self.t == 0 else self.capital
        self.next_yield = self.np_random.random()
        return np.array([self.t, self.next_yield, self.capital], np.float32)

    def get_reward(self, action):
        self.capital += action * 2.5 * self.next_yield
        return self.capital * (self.t == self.length - 1) - action


@pytest.mark.learning
def test_early_cost_that_pays_late_is_learned():
    """The optimum is 22.5. A policy that is optimal for the initial horizon earns about 4."""
    run = train(InvestmentEnv, 100_000)
    assert steadyrl.evaluate(run, InvestmentEnv, episodes=200).mean > 20
    gamma = run.metrics()["gamma"]
    assert (gamma[20], gamma[-1]) == pytest.approx((0.94, 0.995))
