import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import create_context

from steadyrl import A2C
from steadyrl.algorithms.trust_region import BatchStatistics, TrustRegionState


def compute_step_kl(size):
    return size**2


@pytest.mark.parametrize(
    ("update_count", "lr_scale", "limit_fraction"),
    [(0, 1, 0.01), (41, 1, 0.42), (500, 1, 1), (500, 0.5, 0.25)],
)
def test_kl_limit_ramps_up_during_warm_up_and_scales_with_squared_lr_scale(
    update_count, lr_scale, limit_fraction
):
    settings = A2C(warm_up=100 * A2C().batch_size, learning_rate=0.5)
    _, result = TrustRegionState(1.0).choose_step_size(
        settings, create_context(update_count=update_count), jnp.float32(lr_scale), compute_step_kl
    )
    assert result.kl == pytest.approx(0.95**2 * settings.max_kl * limit_fraction, rel=1e-4)


@pytest.mark.parametrize(
    ("learning_rate", "target_kl_ratio", "expected"),
    [(0.01, 0.1, 10), (1e-6, 0.1, 30), (5, 0.1, 1), (0.01, 0, 1)],
)
def test_lr_multiplier_converges_to_target_kl(learning_rate, target_kl_ratio, expected):
    settings = A2C(learning_rate=learning_rate, max_kl=0.1, kl_aim=target_kl_ratio, warm_up=0)

    def update_multiplier(_, trust_region):
        return trust_region.choose_step_size(
            settings, create_context(), jnp.ones(()), compute_step_kl
        )[0]

    trust_region = jax.lax.fori_loop(0, 200, update_multiplier, TrustRegionState(jnp.ones(())))
    assert trust_region.lr_multiplier == pytest.approx(expected, rel=1e-3)


def compute_lr_scale(rewards, **settings):
    return TrustRegionState.compute_lr_scale(
        A2C(**settings), create_context(), BatchStatistics.from_batch(rewards, 0 * rewards, None)
    )


@pytest.mark.parametrize("steps", [1, 128, 65_536])
def test_equal_rewards_are_detected_despite_rounding(steps):
    for reward in np.random.default_rng(0).lognormal(0, 3, 20):
        assert compute_lr_scale(jnp.full(steps, reward)) == 0


@pytest.mark.parametrize("rewards", [[-1.0, -1], [0.0, 0], [1000.0, 1001]])
def test_only_constant_positive_reward_counts_as_converged(rewards):
    assert compute_lr_scale(jnp.array(rewards)) == 1 == compute_lr_scale(jnp.ones(2), quiet_error=0)
