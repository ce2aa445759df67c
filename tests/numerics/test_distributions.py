import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from steadyrl.numerics.distributions import (
    Distribution,
    correlate_noise,
    decorrelate_actions,
    get_noise_width,
    group_logits,
    to_action_noise,
)

CATEGORY_COUNTS = (2, 3)


def create_mixed_distribution(seed):
    mean, log_std, logits = np.split(np.random.default_rng(seed).normal(0, 0.4, 9), [2, 4])
    return Distribution(
        jnp.array(mean), jnp.array(log_std), group_logits(jnp.array(logits), CATEGORY_COUNTS, None)
    )


def create_categorical(logits, mask=None):
    return Distribution(jnp.zeros(0), jnp.zeros(0), group_logits(logits, (len(logits),), mask))


def sample_batch(distribution, sample_count, continuous_count, category_counts):
    uniform = np.random.default_rng(0).random(
        (sample_count, get_noise_width(continuous_count, category_counts)), np.float32
    )
    return jax.vmap(distribution.sample)(to_action_noise(uniform, continuous_count))


def test_log_prob_matches_scipy():
    distribution = create_mixed_distribution(0)
    expected = stats.norm(distribution.mean, np.exp(distribution.log_std)).logpdf([0.3, -5.0]).sum()
    expected += (
        special.log_softmax(distribution.logits[0, :2])[1]
        + special.log_softmax(distribution.logits[1])[2]
    )
    assert distribution.log_prob(jnp.array([0.3, -5.0, 1, 2])) == pytest.approx(
        float(expected), rel=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_entropy_and_kl_match_monte_carlo_estimates(seed):
    first, second = create_mixed_distribution(seed), create_mixed_distribution(seed + 10)
    samples = sample_batch(first, 100_000, 2, CATEGORY_COUNTS)
    log_p, log_q = (jax.vmap(distribution.log_prob)(samples) for distribution in (first, second))
    assert first.entropy() == pytest.approx(float(-log_p.mean()), abs=0.02)
    assert first.kl(second) == pytest.approx(float((log_p - log_q).mean()), rel=0.03)
    assert first.kl(first) == 0


@pytest.mark.parametrize("mask", [None, np.array([False, True])])
def test_extreme_logits_keep_entropy_and_its_gradient_finite(mask):
    entropy, gradient = jax.value_and_grad(lambda x: create_categorical(x, mask).entropy())(
        jnp.array([0.0, -200])
    )
    assert entropy == pytest.approx(0, abs=1e-6)
    assert np.isfinite(gradient).all()


def test_correlated_noise_has_unit_variance_and_ar1_covariance():
    noise = correlate_noise(np.random.default_rng(0).normal(size=(4, 50_000)), 0.5)
    expected = 0.5 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    np.testing.assert_allclose(np.cov(noise), expected, atol=0.02)


def test_decorrelate_actions_keeps_unit_variance_and_reduces_correlation():
    rng = np.random.default_rng(0)
    innovation, mean = rng.normal(size=(2, 2, 50_000, 1)).astype(np.float32)
    policy = Distribution(jnp.array(mean), jnp.zeros(mean.shape), jnp.zeros((2, 50_000, 1, 2)))
    sampled = policy.sample(
        jnp.dstack([correlate_noise(innovation, 0.8), rng.gumbel(size=(2, 50_000, 2))])
    )
    action = decorrelate_actions(policy, sampled, 0.8, 0.5)
    expected_correlation = 0.4 / np.sqrt(1 - 0.48)
    noise = action[..., 0] - mean[..., 0]
    np.testing.assert_allclose(
        np.cov(noise), [[1, expected_correlation], [expected_correlation, 1]], atol=0.02
    )
    np.testing.assert_array_equal(action[..., 1], sampled[..., 1])


def test_min_probability_penalty_counts_only_legal_categories_below_the_floor():
    logits, mask = jnp.log(jnp.array([0.99, 0.01, 1e-9])), np.array([True, True, False])
    # One of the two legal categories has 1/5 of the minimum probability, which is 0.1 / 2.
    assert create_categorical(logits, mask).compute_min_probability_penalty(0.1) == pytest.approx(
        np.log(5) ** 2 / 2, rel=1e-5
    )
    assert create_categorical(logits, mask).compute_min_probability_penalty(0.01) == 0
    gradient = jax.grad(lambda x: create_categorical(x, mask).compute_min_probability_penalty(0.0))(
        logits
    )
    np.testing.assert_array_equal(gradient, 0)


def test_only_legal_action_is_sampled_regardless_of_its_logit():
    only_second = create_categorical(jnp.array([0.0, -200]), np.array([False, True]))
    assert (sample_batch(only_second, 1000, 0, (2,)) == 1).all()
    assert only_second.sample(None) == 1
