import jax.numpy as jnp
import numpy as np
import pytest

from steadyrl.numerics.advantages import compute_gae, compute_n_step_return, compute_next_values


def compute_reference_gae(reward, value, next_value, terminated, done, gamma, gae_lambda):
    delta = reward + gamma * next_value * ~terminated - value
    advantage = np.zeros_like(delta)
    for start, env_index in np.ndindex(delta.shape):
        for t in range(start, len(delta)):
            advantage[start, env_index] += (gamma * gae_lambda) ** (t - start) * delta[t, env_index]
            if done[t, env_index]:
                break
    return advantage


@pytest.mark.parametrize("seed", range(5))
def test_gae_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    reward, value, final_value = rng.normal(size=(3, 9, 4)).astype(np.float32)
    terminated, truncated = rng.random((2, 9, 4)) < 0.25
    done = terminated | truncated
    final_value[:-1] = np.where(done[:-1], final_value[:-1], value[1:])

    next_value = compute_next_values(
        value, terminated, truncated, lambda t: jnp.asarray(final_value)[t, np.arange(4)]
    )
    actual = compute_gae(reward, value, next_value, terminated, done, 0.9, 0.7)

    expected = compute_reference_gae(reward, value, final_value, terminated, done, 0.9, 0.7)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gae_does_not_cross_episode_boundaries():
    truncated = np.array([0, 0, 1, 0, 0, 1], bool)[:, None]
    value = np.array([10.0, 11, 12, 10, 11, 12])[:, None]
    reward = np.array([1.0, 1, 1, 100, 100, 100])[:, None]
    terminated = np.zeros_like(truncated)
    advantage = compute_gae(reward, value, value + 1, terminated, truncated, 0.9, 0.5)
    np.testing.assert_allclose(advantage[:3, 0], [1.40175, 1.115, 0.7], atol=1e-5)


def test_n_step_return_ends_at_the_first_stop():
    stop = jnp.array([[False, False, False], [False, True, True], [True, False, False]])
    returns, step_counts = compute_n_step_return(jnp.ones((3, 3)), stop, 0.9)
    np.testing.assert_allclose(returns, [2.71, 1.9, 1], rtol=1e-6)
    assert step_counts.tolist() == [3, 2, 1]
