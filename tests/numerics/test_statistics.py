import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.encoding import RESOLUTION


def merge_batches(batches, moments=None):
    moments = moments or RunningMoments.create(batches.shape[-1])
    for batch in batches:
        moments = moments.merge(jnp.asarray(batch))
    return moments


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_merged_moments_match_moments_of_all_data(scale):
    data = scale * np.random.default_rng(0).normal(np.arange(5)[:, None, None], 2, (5, 16, 3))
    moments = merge_batches(data)
    np.testing.assert_allclose(moments.mean, data.mean((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(
        1 / moments.compute_inverse_std(RESOLUTION), data.std((0, 1)), rtol=1e-5
    )


@pytest.mark.parametrize("value", [0, 1000.1])
def test_constant_feature_standardizes_to_about_zero(value):
    moments = merge_batches(np.full((3, 24, 1), value))
    assert abs((np.float32(value) - moments.mean) * moments.compute_inverse_std(RESOLUTION)) < 0.5


def test_reduce_stacked_matches_moments_of_all_valid_rows():
    data, empty = np.random.default_rng(0).normal(size=(3, 8, 2)), RunningMoments.create(2)
    valid = np.arange(8) < np.array([[0], [3], [8]])
    reduced = jax.vmap(empty.summarize)(data, valid).reduce_stacked()
    expected = (11 / 24, data[valid].mean(0), data[valid].var(0))
    np.testing.assert_allclose(np.hstack(reduced), np.hstack(expected), rtol=1e-5)


def test_moments_stay_accurate_at_large_count():
    initial = RunningMoments(jnp.float32(1e10), jnp.array([2.0]), jnp.array([9.0]))
    moments = merge_batches(np.full((1, 8, 1), 50.0), initial)
    np.testing.assert_allclose([moments.mean[0], moments.variance[0]], [2, 9], rtol=1e-5)
