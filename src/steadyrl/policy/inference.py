"""The compiled functions behind `Policy`."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
from jax import Array

from steadyrl.numerics.distributions import to_action_noise
from steadyrl.policy.network import ActorParams, Network
from steadyrl.rollout import PackedObservation
from steadyrl.runtime.compiler import get_cpu_options, jit
from steadyrl.runtime.jaxpr import InferenceFunction
from steadyrl.runtime.packed_tree import PackedTree


@lru_cache(maxsize=16)
def get_jitted_functions(network: Network) -> tuple[Any, ...]:
    """Return the jitted functions, cached per network so that a run's evaluations compile once."""
    actions = network.spaces.actions

    def to_noise(uniform: Array | None) -> Array | None:
        return None if uniform is None else to_action_noise(uniform, actions.continuous_count)

    def act(actor: PackedTree[ActorParams], *arrays: Any) -> tuple[Array, Array | None]:
        *observation_arrays, uniform = arrays
        return network.act(
            actor.unpack(), PackedObservation(*observation_arrays), to_noise(uniform)
        )

    def predict(
        packed_actor: PackedTree[ActorParams],
        critic: dict[str, Array],
        value_transform: tuple[Array, Array],
        observation: PackedObservation,
        uniform: Array | None,
        hidden_state: dict[str, Any],
    ) -> tuple[Any, ...]:
        actor = packed_actor.unpack()
        params = {"actor": actor.layers, "critic": critic}
        fields = network.encode(actor.normalizer, observation)
        outputs = {
            name: network.step(params[name], fields, hidden_state[name], name)
            for name in network.network_names
        }
        features = outputs[network.network_names[-1]][0]
        policy = network.head.compute_distribution(
            actor.layers, outputs["actor"][0], observation.mask
        )
        sample = policy.sample(to_noise(uniform))
        value, grouped_probabilities = network.head.evaluate_action(
            params, features, policy, sample
        )
        groups = [
            grouped_probabilities[:, group, :size]
            for group, size in enumerate(actions.category_counts)
        ]
        probabilities = jnp.concatenate(groups, -1) if groups else grouped_probabilities[..., 0]
        hidden_state = {name: output[1] for name, output in outputs.items()}
        scale, shift = value_transform
        return (
            sample,
            value * scale + shift * (1 - network.head.estimate_cut(params, features)),
            probabilities,
            policy.sample(None)[:, : actions.continuous_count],
            jnp.exp(policy.log_std),
            hidden_state,
        )

    options = get_cpu_options(16 * network.size, acts_once=True)  # batches are usually small
    jitted = (
        jit(x, compiler_options=options) for x in (predict, network.encoder.create_normalizer)
    )
    return InferenceFunction(act, options), *jitted
