from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL_SETTINGS, assert_same_weights, has_same_weights, train, train_small
from simulators import CueEnv
from toy_envs import DeepSeaJaxEnv

import steadyrl
from steadyrl.algorithms.intrinsic_reward import CountBonus, find_first_visits
from steadyrl.engine.sharding import DeviceMesh
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.encoding import Encoder
from steadyrl.rollout import PackedObservation, Rollout
from steadyrl.settings import PRESETS
from steadyrl.spaces import Spaces


def create_count_bonus(space):
    return CountBonus(
        Encoder(Spaces(space, Discrete(2)).observations, True), DeviceMesh((None,)), 1.0
    )


def create_single_env_rollout(states, done):
    observation = PackedObservation(jnp.array(states, float)[:, None, None], None, None)
    zero, done = jnp.zeros((len(states), 1)), jnp.array(done, bool)[:, None]
    return Rollout(
        observation._replace(floats=0 * observation.floats),
        zero[..., None],
        zero,
        zero > 0,
        done,
        observation,
    )


def test_find_first_visits_matches_linear_search():
    rng = np.random.default_rng(0)
    hash_history, episode_length = rng.integers(6, size=(3, 30)), rng.integers(1, 20, size=(10, 3))
    expected = [
        [
            hash_history[n, 20 + t] not in hash_history[n, 21 + t - episode_length[t, n] : 20 + t]
            for n in range(3)
        ]
        for t in range(10)
    ]
    np.testing.assert_array_equal(
        find_first_visits(jnp.array(hash_history), jnp.array(episode_length)), expected
    )


def test_bonus_is_inverse_sqrt_of_count_on_first_visit_per_episode():
    count_bonus = create_count_bonus(Discrete(9))
    rollout = create_single_env_rollout([1, 2, 1, 1, 3, 1], [0, 0, 1, 0, 0, 0])
    episode_length = jnp.array([[1], [2], [3]] * 2)
    bonus = count_bonus.compute_bonus(*count_bonus.init(1), rollout, episode_length)[2][:, 0]
    np.testing.assert_allclose(bonus / bonus[1], [0.5, 1, 0, 0.5, 1, 0], rtol=1e-6)


def test_feature_constant_within_episodes_does_not_affect_hashes():
    def get_max_visit_count(task_ids):
        count_bonus, rollout = (
            create_count_bonus(Box(0, 9, (2,))),
            create_single_env_rollout([1, 2, 1, 2], [0, 1, 0, 1]),
        )
        context = jnp.array(task_ids, float)[:, None, None]
        before, after = (
            x._replace(floats=jnp.concatenate([x.floats, context], -1))
            for x in (rollout.observation, rollout.next_observation)
        )
        rollout = rollout._replace(observation=before, next_observation=after)
        episode_length = jnp.array([[1], [2]] * 2)
        return count_bonus.compute_bonus(*count_bonus.init(1), rollout, episode_length)[
            0
        ].counts.max()

    assert get_max_visit_count([3, 3, 7, 7]) == get_max_visit_count([3, 3, 3, 3]) == 2


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_nearby_states_share_a_hash_at_any_scale(unit):
    states = np.random.default_rng(0).normal(size=(200, 5)).astype("f")
    hash_moments = RunningMoments(jnp.ones(()), jnp.zeros(5), jnp.full(5, unit**2))
    hash_states = partial(
        create_count_bonus(Box(-1, 1, (5,))).hash_states,
        hash_moments=hash_moments,
        is_varying=jnp.ones(5),
    )
    assert (hash_states(unit * states) == hash_states(unit * (states + 1e-4))).mean() > 0.95
    assert len(set(hash_states(unit * states).tolist())) > 195


@pytest.mark.parametrize(
    ("returns", "expected_fraction"),
    [([-200] * 40, 1), (range(1, 41), 0), ([9, *[500] * 39], 0), ([-1, *[0] * 39], 1)],
    ids=["constant", "dense", "solved", "rare penalty"],
)
def test_bonus_gate_detects_uninformative_returns(returns, expected_fraction):
    count_bonus = create_count_bonus(Discrete(2))
    visit_counts = count_bonus.init(1)[0]
    for episode_return in returns:
        visit_counts = count_bonus.update_bonus_gate(
            visit_counts,
            create_single_env_rollout([0], [1]),
            jnp.full((1, 1), episode_return, float),
            0,
        )
    assert float(visit_counts.uninformative_fraction) == pytest.approx(expected_fraction, abs=0.1)


def test_intrinsic_reward_is_off_for_dense_rewards_and_reference_presets():
    run = train("Pendulum-v1", 4000, **SMALL_SETTINGS)
    assert not run.metrics()["curiosity"].any()
    assert has_same_weights(run, train("Pendulum-v1", 4000, curiosity=0, **SMALL_SETTINGS))
    presets = (PRESETS["sb3"]["a2c"], PRESETS["sb3"]["ppo"], PRESETS["textbook"]["a2c"])
    assert [preset["curiosity"] for preset in presets] == [0, 0, 0]


@pytest.mark.learning
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_intrinsic_reward_solves_deep_sea_and_logs_only_extrinsic_returns(algo):
    run = train(DeepSeaJaxEnv(), 40_000, algo=algo)
    weight = run.metrics()["curiosity"]
    assert run.eval_return == 1 and weight.max() > 0.8 and weight[len(weight) * 2 // 3] == 0
    assert set(run.episodes()["return"]) == {0, 1}


def test_diagnose_suggests_enabling_intrinsic_reward():
    (finding,) = steadyrl.diagnose(train_small(DeepSeaJaxEnv(), 20_000, curiosity=0))
    assert finding.cause == "no reward signal" and "--curiosity 0.5" in finding.command


def test_intrinsic_reward_matches_across_resume_runners_and_devices():
    settings = SMALL_SETTINGS | {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1280}
    reference_run = train(DeepSeaJaxEnv(), **settings)
    assert not has_same_weights(reference_run, train(DeepSeaJaxEnv(), **settings, curiosity=1))
    with steadyrl.Trainer(DeepSeaJaxEnv(), out="run", progress=False, **settings) as trainer:
        trainer.advance(400)
    assert_same_weights(reference_run, steadyrl.resume("run", env=DeepSeaJaxEnv(), progress=False))
    for overrides in ({"backend": "gymnasium"}, {"devices": 2}):
        assert_same_weights(reference_run, train(DeepSeaJaxEnv(), **settings | overrides), 1e-4)


@pytest.mark.learning
def test_greedy_rollouts_reduce_gap_between_training_and_eval_returns():
    slow_settings = {"learning_rate": 1e-3, "decay_fraction": 1, "max_kl": "inf"}
    slow_settings |= SMALL_SETTINGS | {"log_every": 1000}
    greedy_run, baseline_run = (
        train(CueEnv, 8000, rehearsal=fraction, **slow_settings) for fraction in (0.5, 0)
    )
    gaps = [
        run.eval_return - run.metrics()["episode_return"][-1] for run in (greedy_run, baseline_run)
    ]
    assert gaps[0] < gaps[1] - 2
