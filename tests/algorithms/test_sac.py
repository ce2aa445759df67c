import math

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import scipy.stats
from gymnasium.spaces import Box, Dict, Discrete, Text
from helpers import (
    SMALL_SETTINGS,
    assert_same_weights,
    collect_rollout,
    create_context,
    get_env_properties,
    train,
)
from toy_envs import AnySpaceEnv, ContinuousBanditEnv, CounterEnv

import steadyrl
from steadyrl import SAC, SettingsError
from steadyrl.algorithms import replay_buffer
from steadyrl.algorithms.sac import SACAlgorithm
from steadyrl.numerics.distributions import SquashedGaussian
from steadyrl.policy.network import Architecture, Network

FAST_SAC_SETTINGS = SMALL_SETTINGS | {
    "algo": "sac",
    "rollout": 2,
    "minibatch": 16,
    "learning_starts": 0,
}


def test_squashed_log_prob_matches_change_of_variables():
    rng = np.random.default_rng(0)
    mean, log_std, noise = rng.normal(size=(3, 50, 2)).astype("f") * 0.7
    action, log_prob = SquashedGaussian(mean, log_std, np.zeros((50, 0, 1))).sample_with_log_prob(
        noise
    )
    pre_tanh = mean + np.exp(log_std) * noise.astype(float)
    density = scipy.stats.norm.logpdf(pre_tanh, mean, np.exp(log_std)) + 2 * np.log(
        np.cosh(pre_tanh)
    )
    np.testing.assert_allclose(action, np.tanh(pre_tanh), atol=1e-6)
    np.testing.assert_allclose(log_prob, density.sum(-1), atol=1e-4)


def test_squashed_log_prob_is_accurate_at_center_and_in_saturation():
    policy = SquashedGaussian(jnp.array([[0.0], [50.0]]), jnp.zeros((2, 1)), jnp.zeros((2, 0, 1)))
    expected = np.array([0, 100 - math.log(4)]) - math.log(math.tau) / 2
    np.testing.assert_allclose(
        policy.sample_with_log_prob(jnp.zeros((2, 1)))[1], expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("terminates", "expected"), [(False, [11.743, 11.937, 12.152]), (True, [1, 1.9, 2.71])]
)
def test_targets_use_minimum_critic_and_bootstrap_on_truncation(terminates, expected):
    """The critics give 10 + s and 9 + s, and the soft value of s = 3 is 12 + 0.3911."""
    overrides = {"hidden": (), "gamma": 0.9, "normalize_observations": False, "entropy_aim": -3}
    settings = SAC(**overrides, num_envs=1, rollout=6, buffer=6)

    def make_env():
        return CounterEnv(terminates=terminates, action_space=Box(-1, 1, (1,)))

    network = Network(get_env_properties(make_env).spaces, Architecture.from_settings(settings))
    algorithm, rollout = SACAlgorithm(network, settings, lambda x: x), collect_rollout(make_env, 6)
    actor, critic = jnp.zeros((2, 2)), jnp.array([[1.0, 1], [0, 0], [10, 9]])
    train_state = algorithm.init({"actor": {"head": actor}, "critic": {"head": critic}}, rollout)
    train_state = train_state._replace(
        state=train_state.state._replace(log_temperature=math.log(0.1))
    )
    buffer = replay_buffer.insert(train_state.per_env, rollout, 0)
    uniform = np.array([[0, 0.9], [0, 0.7], [0, 0.55]], "f")  # the first three steps
    batch = replay_buffer.sample(buffer, uniform, 5, 6, 3, 0.9, create_context().reward_transform)
    targets = algorithm.compute_targets(train_state, batch, create_context(), jnp.zeros((3, 1)))
    np.testing.assert_allclose(sorted(targets), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("actions", "message"), [(Discrete(3), "--algo dqn"), (Box(-np.inf, 1, (2,)), "needs bounds")]
)
def test_sac_rejects_unsupported_action_spaces(actions, message):
    with pytest.raises(SettingsError, match=message):
        train(lambda: CounterEnv(action_space=actions), algo="sac")


@pytest.mark.learning
@pytest.mark.usefixtures("enable_optimizations")
def test_sac_learns_pendulum_in_ten_thousand_steps():
    run = train("Pendulum-v1", 10_000, algo=SAC(), eval_episodes=50)
    assert run.eval_return > -220
    assert np.nanmean(run.metrics()["entropy"][-5:]) == pytest.approx(-0.5, abs=0.3)
    assert not [x for x in steadyrl.diagnose(run) if x.cause != "still improving"]


def test_sac_resumes_exactly_and_is_invariant_to_reward_scale():
    reference_run = train("Pendulum-v1", 400, **FAST_SAC_SETTINGS)
    with steadyrl.Trainer(
        "Pendulum-v1", steps=400, out="run", progress=False, **FAST_SAC_SETTINGS
    ) as trainer:
        trainer.advance(160)
    assert_same_weights(reference_run, steadyrl.resume("run", progress=False))

    class ScaledRewardEnv(ContinuousBanditEnv):
        def get_reward(self, action):
            return 1024 * super().get_reward(action)

    baseline_params, scaled_params = (
        train(env, **FAST_SAC_SETTINGS).policy.parameters.params
        for env in (ContinuousBanditEnv, ScaledRewardEnv)
    )
    jax.tree.map(np.testing.assert_allclose, baseline_params, scaled_params)


def test_sac_trains_predicts_and_exports_with_mixed_observation_space():
    observation_space = Dict(
        picture=Box(0, 255, (16, 16, 3), np.uint8), code=Discrete(2000), note=Text(5)
    )
    run = train(
        lambda: AnySpaceEnv(observation_space=observation_space, action_space=Box(2, 5, (3,))),
        **FAST_SAC_SETTINGS,
    )
    observation = observation_space.sample()
    prediction = run.policy.predict(observation)
    np.testing.assert_allclose(prediction.action, 3.5 + 1.5 * prediction.mean, rtol=1e-5)
    assert np.isfinite(prediction.value)
    feeds = {f"observation.{name}": np.array([x]) for name, x in observation.items()}
    feeds["observation.note"] = steadyrl.spaces.text.count_words(observation["note"])[None]
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    np.testing.assert_allclose(session.run(None, feeds)[0][0], prediction.action, rtol=1e-4)
