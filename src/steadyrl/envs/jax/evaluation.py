"""Evaluation of a JAX env, which runs full episodes in one compiled loop."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.envs.batch import EpisodeResults, allocate_rollout
from steadyrl.envs.host.sync_batch import RestartCounter, SyncEnvBatch
from steadyrl.envs.info_metrics import extract_info_metrics
from steadyrl.envs.instance_pool import InstancePool
from steadyrl.envs.jax.env import CompiledEnv, PackedJaxEnv, is_rollout_valid, select_rows
from steadyrl.envs.watchdog import Watchdog
from steadyrl.numerics.distributions import (
    Distribution,
    get_noise_width,
    group_logits,
    to_action_noise,
)
from steadyrl.numerics.statistics import zeros
from steadyrl.policy.network import Network
from steadyrl.policy.policy import Policy
from steadyrl.rollout import PackedObservation, Rollout
from steadyrl.runtime.compiler import get_cpu_options, jit
from steadyrl.runtime.cpu_client import get_low_latency_cpu
from steadyrl.spaces import Spaces

CHUNK_STEPS = 1000  # steps per compiled call, which Ctrl-C cannot interrupt


class _EvalCarry(NamedTuple):
    """The state of N envs. A finished env stays frozen at the state before its last step."""

    key: Array  # [N, 2] uint32
    state: Any
    observation: PackedObservation
    hidden_state: Array | None


class _EvalChunk(NamedTuple):
    """The loop state of one compiled call."""

    carry: _EvalCarry
    active: Array  # [N]
    steps: Array  # []
    rewards: Array  # [CHUNK_STEPS, N]
    info_sums: Array  # [N, K]
    length: Array  # [N]
    info: dict[str, Array]  # [N] info metrics of each env's last step
    is_valid: Array  # []


class JaxEvalBatch(SyncEnvBatch):
    """Adds a compiled `run_episodes`. The inherited `step` produces the same episodes."""

    def __init__(
        self,
        env: CompiledEnv,
        pool: InstancePool,
        spaces: Spaces,
        num_envs: int,
        watchdog: Watchdog,
    ) -> None:
        arrays = allocate_rollout(spaces, 1, num_envs)
        super().__init__(pool, spaces, arrays, watchdog, RestartCounter(0), range(num_envs))
        self.packed = PackedJaxEnv(env, spaces)
        self._reset_envs = jit(jax.vmap(self._reset_env))
        self._run_chunk = jit(
            self._compute_chunk, static_argnums=(0, 1), compiler_options=get_cpu_options(0)
        )

    def run_episodes(
        self,
        policy: Policy | None,
        deterministic: bool,
        seeds: Sequence[int],
        max_steps: int,
        deadline: float,
    ) -> EpisodeResults | None:
        # The same derivation as `JaxToGymnasium.reset`.
        reset_seeds = np.array(
            [np.random.default_rng(seed).integers(2**31) for seed in seeds], "uint32"
        )
        network, actor = (policy.network, policy.packed_params) if policy else (None, None)
        device = actor.flat.device if actor else get_low_latency_cpu()
        hidden_state = network.init_hidden_state(self.size) if network else None
        reset_seeds, hidden_state = jax.device_put((reset_seeds, hidden_state), device)
        carry = _EvalCarry._make([*self._reset_envs(reset_seeds), hidden_state])
        is_greedy = network is not None and (deterministic or not network.head.is_stochastic)
        results = EpisodeResults.create(self.size, self.spaces)
        for start_step in range(0, max_steps, CHUNK_STEPS):
            step_count = min(CHUNK_STEPS, max_steps - start_step)
            chunk = self._run_chunk(network, is_greedy, actor, carry, ~results.done, step_count)
            carry, host_chunk = chunk.carry, jax.device_get(chunk._replace(carry=None))
            if not host_chunk.is_valid:
                return None  # the caller falls back to `step`, which reports the invalid value
            for env_index in np.flatnonzero(~host_chunk.active & ~results.done).tolist():
                results.infos[env_index] = extract_info_metrics(
                    {name: x[env_index] for name, x in host_chunk.info.items()}
                )
            results.returns[:] += host_chunk.rewards.sum(0, dtype=float)
            results.info_sums[:] += host_chunk.info_sums
            results.length[:] += host_chunk.length
            results.done[:] = ~host_chunk.active
            if results.done.all() or time.perf_counter() >= deadline:
                break
        return results

    # Traced code

    def _reset_env(self, seed: Array) -> tuple[Array, Any, PackedObservation]:
        key, subkey = jax.random.split(jax.random.key(seed))
        return jax.random.key_data(key), *self.packed.reset(subkey)

    def _compute_chunk(
        self,
        network: Network | None,
        is_greedy: bool,
        actor: Any,
        carry: _EvalCarry,
        active: Array,
        step_count: Array,
    ) -> _EvalChunk:
        actions = self.spaces.actions
        actor = actor.unpack() if actor else None

        def select_actions(carry: _EvalCarry, keys: Array) -> tuple[Array, Array | None]:
            if network and is_greedy:
                return network.act(actor, carry.observation, None, carry.hidden_state)
            continuous = actions.continuous_count
            width = get_noise_width(continuous, actions.category_counts)

            def sample_uniform(key: Array) -> Array:
                return jax.random.uniform(jax.random.fold_in(key, 2), (width,), dtype=jnp.float32)

            uniform = jax.vmap(sample_uniform)(keys)
            noise = to_action_noise(uniform, continuous)
            if network:
                return network.act(actor, carry.observation, noise, carry.hidden_state)
            uniform_logits = zeros(self.size, sum(actions.category_counts))
            logits = group_logits(uniform_logits, actions.category_counts, carry.observation.mask)
            mean = 2 * uniform[:, :continuous] - 1
            return Distribution(mean, jnp.full_like(mean, -jnp.inf), logits).sample(noise), None

        @jax.jit  # so that `eval_shape` below does not trace it a second time
        def step(carry: _EvalCarry) -> tuple[_EvalCarry, Rollout, dict[str, Array], Array]:
            keys = jax.random.wrap_key_data(carry.key)
            next_keys, step_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
            action, hidden_state = select_actions(carry, keys)
            state, observation, reward, terminated, truncated, info, row = self.packed.step(
                step_keys, carry.state, action
            )
            transition = Rollout(
                carry.observation, action, reward, terminated, truncated, observation
            )
            next_carry = _EvalCarry(
                jax.random.key_data(next_keys), state, observation, hidden_state
            )
            values = zeros(self.size, 0) if row is None else self.spaces.get_info_values(row)
            return next_carry, transition, info, values

        def advance_chunk(chunk: _EvalChunk) -> _EvalChunk:
            next_carry, transition, info, info_values = step(chunk.carry)
            still_active = chunk.active & ~transition.done
            return _EvalChunk(
                carry=jax.tree.map(partial(select_rows, still_active), next_carry, chunk.carry),
                active=still_active,
                steps=chunk.steps + 1,
                rewards=chunk.rewards.at[chunk.steps].set(
                    jnp.where(chunk.active, transition.reward, 0)
                ),
                info_sums=chunk.info_sums + jnp.where(chunk.active[:, None], info_values, 0),
                length=chunk.length + chunk.active,
                info=jax.tree.map(partial(jnp.where, chunk.active), info, chunk.info),
                is_valid=is_rollout_valid(self.spaces, transition),
            )

        info = {name: zeros(self.size) for name in step.eval_shape(carry)[2]}
        rewards, length = zeros(CHUNK_STEPS, self.size), zeros(self.size).astype(int)
        info_sums = zeros(self.size, len(self.spaces.info_keys))
        initial_chunk = _EvalChunk(
            carry, active, jnp.int32(0), rewards, info_sums, length, info, jnp.bool_(True)
        )
        return lax.while_loop(
            lambda x: (x.steps < step_count) & x.active.any() & x.is_valid,
            advance_chunk,
            initial_chunk,
        )
