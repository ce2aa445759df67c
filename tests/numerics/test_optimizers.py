import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steadyrl.algorithms.trust_region import run_line_search
from steadyrl.numerics.optimizers import apply_updates, make_optimizer
from steadyrl.numerics.soap import MAX_PRECONDITIONED_SIZE, create_soap


@pytest.mark.parametrize("exponent", [1, 2, 4])
def test_line_search_satisfies_kl_limit_for_non_quadratic_kl(exponent):
    step = run_line_search(lambda size: 50 * size**exponent, jnp.float32(1), 0.01)
    assert 0 < step.kl <= 0.01
    assert step.kl == pytest.approx(float(50 * step.size**exponent))


def test_line_search_keeps_step_within_kl_limit_unchanged():
    step = run_line_search(lambda size: size**2, jnp.float32(0.05), 0.01)
    assert step.size == pytest.approx(0.05)


def test_line_search_returns_zero_step_for_non_finite_kl():
    assert run_line_search(lambda size: size * jnp.nan, jnp.float32(1), 0.01).size == 0


def test_soap_outperforms_adam_on_rotated_ill_conditioned_problem():
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(12, 12)))[0] * np.logspace(0, -2, 12)
    optimum = rng.normal(size=(12, 6))

    def compute_final_distance(name):
        optimizer = make_optimizer(name)

        def apply_step(carry, step_size):
            params, state = carry
            updates, state = optimizer.update(mixing @ mixing.T @ (params - optimum), state)
            return (apply_updates(params, updates, step_size), state), None

        start = jnp.zeros((12, 6))
        (end, _), _ = jax.lax.scan(
            apply_step, (start, optimizer.init(start)), jnp.linspace(0.1, 0, 400)
        )
        return np.linalg.norm(end - optimum)

    assert compute_final_distance("soap") < 0.1 * compute_final_distance("adam")


def test_soap_skips_large_axes_and_stays_finite_on_zero_gradients():
    params = {"wide": jnp.zeros((MAX_PRECONDITIONED_SIZE[1] + 1, 3)), "vector": jnp.zeros(4)}
    optimizer = create_soap()
    updates, state = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert [group.left for group in state.groups] == [None, None]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((updates, state)))
