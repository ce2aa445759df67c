from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation
from helpers import (
    SMALL_SETTINGS,
    assert_same_weights,
    collect_rollout,
    create_context,
    get_env_properties,
    has_same_weights,
    read_tensors,
    train,
    train_small,
)
from simulators import CueEnv
from toy_envs import ContinuousBanditEnv, CounterEnv, SignEnv, ToyEnv

from steadyrl import A2C, PPO, Policy
from steadyrl.algorithms.a2c import A2CAlgorithm
from steadyrl.algorithms.auxiliary_losses import MIN_PROBABILITY_COEF
from steadyrl.algorithms.ppo import PPOAlgorithm
from steadyrl.numerics import microbatch
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.serialization import Parameters
from steadyrl.settings import TaskShape, merge_settings

TABULAR_SETTINGS = A2C(
    hidden=(),
    gamma=0.9,
    gae_lambda=0.5,
    normalize_advantages="none",
    normalize_observations=False,
    optimizer="sgd",
    learning_rate=1e-3,
    warm_up=0,
    time_aware=False,
)
TD_ERROR_THRESHOLD = TABULAR_SETTINGS.quiet_error / (
    1 - TABULAR_SETTINGS.gamma
)  # for a constant reward of 1


class TabularCounter(CounterEnv):
    observation_space = Discrete(4)

    def get_observation(self):
        return self.t


def create_algorithm(env, steps, settings, num_envs=1):
    network = Network(get_env_properties(env).spaces, Architecture.from_settings(settings))
    algorithm = A2CAlgorithm(network, settings, lambda x: x)
    rollout = collect_rollout(env, steps, num_envs)
    train_state = algorithm.init(network.init(0, settings), rollout)
    return algorithm, jax.tree.map(jnp.asarray, train_state), jax.tree.map(jnp.asarray, rollout)


def estimate_counter_advantages(steps, settings=TABULAR_SETTINGS, **env_kwargs):
    """Estimate advantages on the counter env with a tabular critic, V(s) = 10 + s."""
    algorithm, train_state, rollout = create_algorithm(
        partial(TabularCounter, **env_kwargs), steps, settings
    )
    train_state.params["critic"]["head"] = jnp.array([[10.0], [11], [12], [13], [0]])
    return algorithm, *jax.jit(algorithm.estimate_advantages)(
        train_state, rollout, create_context()
    )[:2]


@pytest.mark.parametrize(
    ("steps", "env_kwargs", "advantages", "target"),
    [
        (3, {}, [1.40175, 1.115, 0.7], 12.7),
        (4, {}, [1.40175, 1.115, 0.7, 0.9], 12.7),
        (2, {}, [1.26, 0.8], None),
        (3, {"terminates": True, "truncates": False}, [-0.9675, -4.15, -11], 1),
        (4, {"terminates": True, "truncates": True}, [-0.9675, -4.15, -11, 0.9], 1),
    ],
)
def test_gae_matches_expected_values_on_counter_env(steps, env_kwargs, advantages, target):
    _, _, batch = estimate_counter_advantages(steps, **env_kwargs)
    np.testing.assert_allclose(batch.advantage[:, 0], advantages, atol=1e-5)
    assert target is None or batch.target[2, 0] == pytest.approx(target)


@pytest.mark.parametrize("overrides", [{"memory": "gru"}, {"normalize_advantages": "batch"}])
def test_microbatched_update_matches_full_batch_update(monkeypatch, overrides):
    settings = replace(TABULAR_SETTINGS, learning_rate=0.1, hidden=(8,), **overrides)
    algorithm, train_state, rollout = create_algorithm(SignEnv, 6, settings, num_envs=8)
    # The microbatches have different numbers of valid steps.
    valid = np.random.default_rng(0).random((6, 8)) < np.linspace(0, 1, 8)
    rollout = rollout._replace(valid=valid, terminated=rollout.terminated | ~valid)

    def trace_and_update():
        traced = jax.jit(lambda *x: algorithm.update(*x)).trace(
            train_state, rollout, create_context()
        )
        return traced.jaxpr, traced.lower().compile()(train_state, rollout, create_context())

    full_jaxpr, full_result = trace_and_update()
    monkeypatch.setattr(microbatch, "MICROBATCH_SIZE", 12)
    microbatch_jaxpr, microbatch_result = trace_and_update()
    assert str(microbatch_jaxpr).count("scan") > str(full_jaxpr).count("scan")
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-6), microbatch_result, full_result
    )


@pytest.mark.parametrize(
    ("progress_remaining", "greedy_envs"), [(0.6, []), (0.5, [0, 2]), (0.01, [0, 2])]
)
def test_greedy_rollouts_use_odd_envs_late_in_training(progress_remaining, greedy_envs):
    algorithm, *_ = create_algorithm(TabularCounter, 1, TABULAR_SETTINGS)
    noise = algorithm.explore(
        jnp.full((5, 3, algorithm.uniform_count), 0.9), progress_remaining, jnp.arange(3, 6)
    )
    assert np.flatnonzero((noise == 0).all((0, 2))).tolist() == greedy_envs


def test_value_loss_is_zero_for_exact_critic():
    algorithm, train_state, batch = estimate_counter_advantages(2)
    train_state.params["critic"]["head"] = jnp.array([[0.0], [10], [0], [0], [0]])
    _, (*_, metrics) = algorithm.loss(
        train_state.params, batch._replace(target=jnp.array([[0.0], [10]])), create_context()
    )
    assert metrics["value_loss"] == 0


def test_critic_gradient_comes_only_from_value_loss_with_fixed_target():
    algorithm, train_state, batch = estimate_counter_advantages(3)
    last_step = jax.tree.map(lambda x: x[-1:], batch)
    gradients, _ = jax.grad(algorithm.loss, has_aux=True)(
        train_state.params, last_step, create_context()
    )
    np.testing.assert_allclose(gradients["critic"]["head"][:4, 0], [0, 0, -0.7, 0], atol=1e-5)
    assert np.abs(gradients["actor"]["head"]).max() > 0.1


def test_entropy_increases_with_zero_advantages():
    algorithm, train_state, batch = estimate_counter_advantages(
        3, replace(TABULAR_SETTINGS, learning_rate=1)
    )
    train_state.params["actor"]["head"] = (
        train_state.params["actor"]["head"].at[-1].set(jnp.array([1.0, -1]))
    )
    batch = batch._replace(advantage=jnp.zeros_like(batch.advantage))
    updated, _ = jax.jit(algorithm.apply_gradient_step)(train_state, batch, create_context())
    before, after = (
        algorithm.compute_policy(m.params["actor"], batch).entropy() for m in (train_state, updated)
    )
    assert (after > before).all()


def test_min_probability_penalty_raises_collapsed_action_until_annealed():
    algorithm, train_state, batch = estimate_counter_advantages(3)
    head = train_state.params["actor"]["head"]
    train_state.params["actor"]["head"] = jnp.zeros_like(head).at[-1, 0].set(20)
    batch = batch._replace(advantage=jnp.zeros_like(batch.advantage))
    compute_gradient = jax.grad(lambda *inputs: algorithm.loss(*inputs)[0])
    early, late, with_outlier_penalty = (
        compute_gradient(train_state.params, batch, create_context(**x))["actor"]["head"][-1, 1]
        for x in ({}, {"decay": 1e-9}, {"has_outlier_penalty": True})
    )
    assert with_outlier_penalty == pytest.approx(0, abs=1e-9)
    assert early == pytest.approx(
        -MIN_PROBABILITY_COEF * (20 + np.log(TABULAR_SETTINGS.choice_floor / 2)), rel=1e-3
    )
    assert late == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("td_error", "last_reward", "lr_scale"),
    [(1, 1, 1), (TD_ERROR_THRESHOLD / 2, 1, 0.25), (TD_ERROR_THRESHOLD / 2, 1.01, 1)],
)
def test_step_size_shrinks_when_rewards_are_constant_and_predicted(td_error, last_reward, lr_scale):
    algorithm, train_state, batch = estimate_counter_advantages(3)
    batch = batch._replace(target=jnp.array([[10.0], [11], [12]]) + td_error)
    batch = batch._replace(reward=batch.reward.at[-1].set(last_reward))
    updated, metrics = jax.jit(algorithm.apply_gradient_step)(train_state, batch, create_context())
    assert metrics["step_size"] == pytest.approx(1e-3 * lr_scale, rel=1e-3)
    bias_change = updated.params["critic"]["head"][-1, 0]  # SGD, on a gradient clipped to 0.5
    gradient = min(td_error, 0.5 / np.sqrt(4 / 3))
    full_step = (
        TABULAR_SETTINGS.critic_learning_rate * gradient + TABULAR_SETTINGS.level_rate * td_error
    )
    assert bias_change == pytest.approx(lr_scale * full_step, rel=2e-3)


@pytest.mark.learning
def test_correlated_noise_does_not_degrade_pendulum_return():
    for seed in range(3):
        returns = train("Pendulum-v1", 100_000, seed=seed, learning_rate=0.03).episodes()
        assert returns["return"][-100:].mean() > -250


def test_sb3_preset_update_matches_numpy_reference():
    settings = merge_settings(preset="sb3").algorithm
    algorithm, train_state, rollout = create_algorithm("CartPole-v1", 12, settings, num_envs=3)
    rng = np.random.default_rng(0)
    rollout = rollout._replace(action=rng.integers(2, size=(12, 3, 1)).astype(np.float32))
    assert rollout.terminated.any()
    updated, _ = jax.jit(algorithm.update)(train_state, rollout, create_context(gamma=0.99))

    names, (params, data) = (
        ("dense0", "dense1", "head"),
        jax.device_get((train_state.params, rollout)),
    )

    def run_forward(network_name, x):
        inputs = []
        for name in names:
            inputs.append(np.hstack([np.tanh(x) if inputs else x, np.ones((len(x), 1))]))
            x = inputs[-1] @ params[network_name][name].astype(float)
        return x, inputs

    def run_backward(network_name, inputs, cotangent):
        for name, x in zip(names[::-1], inputs[::-1], strict=True):
            yield (network_name, name), x.T @ cotangent
            cotangent = (cotangent @ params[network_name][name].T * (1 - x**2))[:, :-1]

    logits, actor_inputs = run_forward("actor", data.observation.floats.reshape(36, 4))
    values, critic_inputs = run_forward("critic", data.observation.floats.reshape(36, 4))
    discounted_return, returns = (
        run_forward("critic", data.next_observation.floats[-1])[0][:, 0],
        [],
    )
    for t in reversed(range(12)):
        discounted_return = data.reward[t] + 0.99 * discounted_return * ~data.terminated[t]
        returns.insert(0, discounted_return)
    advantage = np.reshape(returns, (36, 1)) - values
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    one_hot_action = data.action.reshape(36, 1) == np.arange(2)
    gradients = dict(
        run_backward("actor", actor_inputs, (probabilities - one_hot_action) * advantage / 36)
    )
    gradients |= run_backward("critic", critic_inputs, -advantage / 36)
    norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
    for (network_name, name), gradient in gradients.items():
        gradient = gradient * min(1, 0.5 / norm)
        step = 7e-4 * gradient / (np.sqrt(0.01 * gradient**2) + 1e-5)
        np.testing.assert_allclose(
            params[network_name][name] - updated.params[network_name][name], step, atol=2e-6
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 1, "rollout": 1},
        {
            "algo": "ppo",
            "num_envs": 1,
            "rollout": 5,
            "minibatch": 2,
            "normalize_advantages": "batch",
        },
    ],
)
def test_tiny_batches_of_equal_advantages_keep_params_finite(settings):
    run = train(ToyEnv, 40, hidden=(8,), **settings)
    assert all(np.isfinite(tensor).all() for tensor in read_tensors(run).values())


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_ppo_with_one_epoch_and_one_minibatch_matches_a2c(memory):
    overrides = {
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "hidden": (16,),
        "num_envs": 4,
        "rollout": 8,
    }
    settings = A2C(**overrides, memory=memory, warm_up=0).as_dict()
    a2c = train("CartPole-v1", 320, **settings)
    ppo = train("CartPole-v1", 320, algo="ppo", epochs=1, minibatch=32, **settings)
    assert_same_weights(a2c, ppo, 1e-6)
    assert np.abs(read_tensors(a2c)["params/actor/head"][-1]).max() > 1e-4  # initialized to 0


@pytest.mark.parametrize("units", [{name: 2.0**x} for name in ("unit", "scale") for x in (-20, 20)])
def test_learning_curve_is_invariant_to_reward_and_observation_scale(units):
    """Scaling by a power of 2 does not round, so not even one sampled action may differ."""
    baseline, scaled = (
        train(partial(SignEnv, **env_kwargs), 1280).metrics() for env_kwargs in ({}, units)
    )
    rescaled_returns = scaled["episode_return"] / units.get("unit", 1)
    np.testing.assert_allclose(rescaled_returns, baseline["episode_return"], rtol=1e-5)
    assert baseline["episode_return"][-1] > baseline["episode_return"][0] + 0.2


@pytest.mark.learning
@pytest.mark.parametrize("algo", ["a2c", "ppo", "dqn"])
def test_values_converge_to_true_values_in_env_reward_units(algo):
    terminating_env = partial(CounterEnv, terminates=True)
    truncating_env = partial(
        ToyEnv, terminates=False, truncates=True, get_observation=lambda: np.zeros(1, np.float32)
    )
    policy = train(terminating_env, 30_000, algo=algo, gamma=0.5).policy
    np.testing.assert_allclose(
        policy.predict(np.arange(3.0)[:, None]).value, [1.75, 1.5, 1], atol=0.05
    )
    # Truncation bootstraps, so the value is 1 / (1 - gamma).
    policy = train(truncating_env, 30_000, algo=algo, gamma=0.5).policy
    assert policy.predict([0.0]).value == pytest.approx(2, abs=0.1)


def test_bounded_action_starts_at_midpoint():
    assert train_small(ContinuousBanditEnv, 1).policy.act([0.0])[0] == pytest.approx(15, abs=0.5)


@pytest.mark.learning
def test_bounded_action_converges_to_optimum():
    assert train(ContinuousBanditEnv, 50_000).policy.act([0.0])[0] == pytest.approx(17, abs=0.2)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_applied_update_stays_within_max_kl(env):
    """Recompute the KL divergence from the old and new policies on the rollout's states."""
    settings = A2C(
        hidden=(16,), learning_rate=10, warm_up=0, normalize_observations=False, time_aware=False
    )
    algorithm, train_state, rollout = create_algorithm(env, 16, settings, num_envs=4)
    update, rng = jax.jit(algorithm.update), np.random.default_rng(0)
    observations = np.asarray(rollout.observation.floats).reshape(64, -1)

    def predict(params):
        return Policy(algorithm.network, Parameters(params, None, None, np.float32(1))).predict(
            observations
        )

    measured_kls = []
    for update_count in range(8):
        action = algorithm.network.spaces.actions.sample_uniform(rng, None, 64).reshape(16, 4, 1)
        old = predict(train_state.params)
        train_state, metrics = update(
            train_state, rollout._replace(action=action), create_context(update_count=update_count)
        )
        new = predict(train_state.params)
        gaussian_kl = (
            np.log(new.std / old.std)
            + (old.std**2 + (old.mean - new.mean) ** 2) / (2 * new.std**2)
            - 0.5
        )
        discrete_kl = scipy.special.rel_entr(old.probabilities, new.probabilities)
        measured_kls.append(np.hstack([gaussian_kl, discrete_kl]).sum(1).mean())
        assert metrics["kl"] == pytest.approx(measured_kls[-1], abs=1e-5)
    assert 0.5 * settings.max_kl < max(measured_kls) <= settings.max_kl + 1e-5


def test_logged_kl_never_exceeds_max_kl():
    run = train_small("CartPole-v1", 3200, learning_rate=10, max_kl=0.01, log_every=1)
    assert run.metrics()["kl"].max() <= 0.01
    assert run.metrics()["kl"].max() > 0.001
    assert run.metrics()["shrunk"][:10].all()


def test_ppo_clips_a_ratio_only_where_that_lowers_the_objective():
    algorithm = PPOAlgorithm(
        create_algorithm(CounterEnv, 1, TABULAR_SETTINGS)[0].network, PPO(clip=0.2), lambda x: x
    )
    ratio, advantage = jnp.array([0.5, 0.5, 1.1, 1.5, 1.5]), jnp.array([2.0, -2, 2, 2, -2])
    objective, metrics = algorithm.compute_objective(ratio, advantage)
    gradient = jax.grad(lambda x: algorithm.compute_objective(x, advantage)[0].sum())(ratio)
    np.testing.assert_allclose(objective, [1, -1.6, 2.2, 2.4, -3], rtol=1e-6)
    np.testing.assert_array_equal(gradient, [2, 0, 2, 0, -2])
    assert metrics["clip_fraction"] == pytest.approx(0.8)


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_training_is_invariant_to_constant_reward_offset(algo):
    bonuses = (0, -1, 1000)
    runs = [
        train(CueEnv, 3200, algo=algo, env_kwargs={"bonus": x}, **SMALL_SETTINGS) for x in bonuses
    ]
    for run, bonus in zip(runs[1:], bonuses[1:], strict=True):
        assert has_same_weights(run, runs[0])
        value_difference = (
            run.policy.predict([0.5, 0]).value - runs[0].policy.predict([0.5, 0]).value
        )
        assert value_difference == pytest.approx(bonus / (1 - run.config.algorithm.gamma), rel=1e-3)


@pytest.mark.learning
def test_large_total_steps_with_stop_at_does_not_slow_early_learning():
    small, huge = (
        train("CartPole-v1", steps, stop_at=475, eval_episodes=1) for steps in ("1M", "1B")
    )
    assert small.summary["stopped_by"] == "stop_at" and huge.steps <= 1.5 * small.steps < 100_000
    dqn = merge_settings(algo="dqn", steps="1B", stop_at=475).resolve(TaskShape(4, 0, 0))
    assert dqn.algorithm.epsilon_fraction * dqn.run.steps == pytest.approx(50_000)


def test_feature_constant_in_training_does_not_affect_value():
    env = partial(SignEnv, observation_space=Box(-np.inf, np.inf, (2,)))
    policy = train_small(
        lambda: TransformObservation(env(), lambda x: np.append(x, np.float64(9.81)), None)
    ).policy
    assert policy.predict([0.3, 9.81]).value == policy.predict([0.3, 9.811]).value
