import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import SGD_SETTINGS, assert_same_weights, train, train_small
from toy_envs import SixValueEnv, ToyEnv, WearEnv

import steadyrl
from steadyrl import EnvError, SettingsError
from steadyrl.algorithms.multiplier import CostSums, MultiplierState
from steadyrl.costs import MAX_MULTIPLIER
from steadyrl.settings import merge_settings
from steadyrl.training.summary import Rank


class SixValueVectorEnv(SyncVectorEnv):
    def __init__(self):
        super().__init__([WearEnv] * 4, autoreset_mode=AutoresetMode.SAME_STEP)

    def step(self, actions):
        observation, reward, terminated, truncated, info = super().step(actions)
        info = {key: x for key, x in info.items() if key.startswith("final_obs")}
        return observation, reward, np.full(4, 2.0), terminated, truncated, info


class OfferJaxEnv:
    """Accepting each of ten offers earns its value, uniform in [0, 1], and costs `unit`.

    With a limit of 3 units, the best policy accepts values above 0.7, and earns 2.55.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, key):
        value = jax.random.uniform(key, (1,))
        return (0, value), value

    def step(self, key, state, action):
        (t, value), next_value = state, jax.random.uniform(key, (1,))
        reward, cost = action * value[0], action * self.unit
        return (t + 1, next_value), next_value, reward, cost, t == 9, False, {}


def run_controller(costs, limit):
    """Return the multiplier after each update, whose 10-step episodes have one of `costs`."""

    def update(state, cost):
        sums = CostSums(1.0, cost / 10, 5.5, 0.1, 1.0, cost / 10, cost**2 / 10)
        return state.update(sums, np.float32([limit]), 128)

    return jax.lax.scan(update, MultiplierState.create(1), jnp.float32(costs)[:, None])[1][:, 0]


def test_multiplier_is_bounded_and_recovers_however_long_the_violation_lasted():
    recoveries = [run_controller([1000] * n + [0] * 400, 5)[n - 1 :] for n in (500, 5000)]
    np.testing.assert_allclose(*recoveries, 1e-4)
    assert recoveries[0][0] == pytest.approx(MAX_MULTIPLIER) and recoveries[0][-1] == 0


def test_multiplier_is_independent_of_the_unit_of_the_cost():
    costs = np.random.default_rng(0).uniform(0, 12, 300)
    expected = run_controller(costs, 5)
    assert expected[-1] > 0
    for unit in (2.0**-10, 2.0**10):
        np.testing.assert_allclose(run_controller(costs * unit, 5 * unit), expected, 1e-5)


def test_multiplier_is_zero_under_the_limit_and_grows_at_a_limit_of_zero():
    assert not run_controller([4] * 100, 5).any() and not run_controller([0] * 100, 0).any()
    assert run_controller([1e-6] * 100, 0)[-1] > 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [(25, {"cost": 25}), ("2.5", {"cost": 2.5}), ("cost=25, wear=3", {"cost": 25, "wear": 3})],
)
def test_cost_limit_is_a_number_or_a_table(value, expected):
    assert merge_settings(cost_limit=value).algorithm.cost_limit == expected


@pytest.mark.parametrize("settings", [{"cost_limit": "wear=x"}, {"cost_limit": 1, "algo": "dqn"}])
def test_invalid_cost_limit_is_rejected(settings):
    with pytest.raises(SettingsError, match="cost_limit"):
        merge_settings(**settings)


@pytest.mark.parametrize(
    "env",
    [
        WearEnv,
        SixValueEnv,
        lambda: gym.wrappers.TimeLimit(SixValueEnv(), 10),
        lambda: SyncVectorEnv([WearEnv] * 4),
        SixValueVectorEnv,
    ],
)
def test_evaluation_sums_the_cost_over_each_episode(env):
    assert steadyrl.evaluate(lambda _: 0, env).cost == 6


def test_env_without_a_cost_has_none():
    assert steadyrl.evaluate(lambda _: 0, ToyEnv).cost is None


def test_several_costs_are_logged_and_an_unreachable_limit_is_reported():
    limits = {"cost": 7, "wear": 0.1}
    run = train_small(SixValueEnv, 3200, cost_limit=limits, workers=2, memory="gru", algo="ppo")
    metrics, costs = run.metrics(), run.summary["costs"]
    for column, expected in (("cost", 6), ("cost.cost", 6), ("cost.wear", 1)):
        np.testing.assert_allclose(metrics[f"episode_{column}"], expected, 1e-6)
        assert metrics[f"eval_{column}"][-1] == expected
    assert metrics["multiplier.cost"][-1] == 0 and run.summary["feasible"] is False
    assert (costs["cost"]["out_of_reach"], costs["wear"]["out_of_reach"]) == (False, True)
    finding = steadyrl.diagnose(run)[0]
    assert finding.cause == "cost limit not met" and "out of reach" in finding.advice
    assert "the limit of 0.1 was NOT met" in str(steadyrl.evaluate(run))


def test_missing_cost_is_an_error_before_training(tmp_path):
    with pytest.raises(EnvError, match=r"info\['waer'\] at every step.* Did you mean 'wear'"):
        train_small(WearEnv, cost_limit="waer=1", out="run")
    assert not list((tmp_path / "run").glob("[!.]*"))


def test_cost_that_disappears_later_is_an_error():
    class FailingSensorEnv(WearEnv):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, {"waer": 0} if self.steps < 40 else info

    with pytest.raises(EnvError, match=r"at step .*info\['waer'\] is missing"):
        train_small(FailingSensorEnv, cost_limit="waer=1")


def test_feasible_policy_outranks_any_other():
    assert Rank(0, -100, -100) > Rank(-0.01, 5, 5) > Rank(-0.5, 9, 9)
    assert Rank.from_header({"score": 1, "eval_return": 2}) == Rank(0, 1, 2)


def test_resume_is_exact():
    settings = {"cost_limit": 3, "log_every": 32}
    expected = train_small(OfferJaxEnv, 640, **settings)
    run = train_small(OfferJaxEnv, 640, callback=lambda row: row.step == 416, **settings)
    assert_same_weights(expected, steadyrl.resume(run, env=OfferJaxEnv, progress=False))
    assert expected.metrics()["multiplier"][-1] > 0


def test_two_devices_give_the_same_update():
    settings = SGD_SETTINGS | {"cost_limit": 3, "imitation_coef": 0.1, "imitation_steps": 64}
    runs = [train_small(OfferJaxEnv, 256, devices=count, **settings) for count in (1, 2)]
    assert_same_weights(*runs, tolerance=1e-3)
    np.testing.assert_allclose(*(run.metrics()["multiplier"] for run in runs), atol=1e-4)


@pytest.mark.learning
def test_greedy_policy_is_feasible_and_near_the_optimum():
    run = train(OfferJaxEnv, 100_000, cost_limit=3000, env_kwargs={"unit": 1000.0})
    values = np.linspace(0, 1, 1001)
    accepted = run.policy.act(values[:, None])
    assert 10 * accepted.mean() <= 3 and 10 * (accepted * values).mean() > 0.85 * 2.55
